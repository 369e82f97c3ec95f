// Streamlit calls this at the end of every rerun. It looks for news until it has asked for the next.
const RETRY_SECONDS = 10;
const CLOSED = "The dashboard's server is not answering. <code>tuner dashboard DIR</code> starts it again.";
let following;

export default function ({ data, setTriggerValue }) {
  const self = (following = {});
  let shown;

  async function look() {
    const now = await fetch(`live/${data.topic}`)
      .then((reply) => reply.json())
      .catch(() => ({ version: data.version, panel: CLOSED, seconds: RETRY_SECONDS }));
    if (following !== self) return 0;
    if (now.version !== data.version) {
      setTriggerValue("news", Date.now());
      return RETRY_SECONDS;
    }
    const panel = document.querySelector(".live");
    if (panel && now.panel && now.panel !== shown) panel.innerHTML = shown = now.panel;
    return now.seconds;
  }

  function wait(seconds) {
    setTimeout(async () => {
      if (following === self) wait(document.hidden ? 1 : await look());
    }, 1000 * seconds);
  }

  wait(data.seconds / 2);
  return () => following === self && (following = null);
}
