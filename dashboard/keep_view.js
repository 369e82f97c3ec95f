// Streamlit builds a chart anew whenever its data changes. This gives the new chart the zoom and
// the hidden series that the reader left on the old one.
window.keptViews ??= (() => {
  const views = new Map();

  function remember(plot) {
    const ranges = {};
    for (const [name, axis] of Object.entries(plot.layout)) {
      if (/^[xy]axis/.test(name) && axis.autorange === false) ranges[`${name}.range`] = [...axis.range];
    }
    const hidden = plot.data.filter((trace) => trace.visible === "legendonly");
    views.set(plot.layout.uirevision, { ranges, hidden: hidden.map((trace) => trace.name) });
  }

  function restore(plot) {
    const view = views.get(plot.layout.uirevision);
    if (!view) return;
    const visible = plot.data.map((trace) => (view.hidden.includes(trace.name) ? "legendonly" : true));
    window.Plotly.update(plot, { visible }, view.ranges);
  }

  new MutationObserver(() => {
    for (const plot of document.querySelectorAll(".js-plotly-plot:not([data-kept])")) {
      if (!plot.on || !plot.layout) continue;
      plot.dataset.kept = "";
      restore(plot);
      plot.on("plotly_relayout", () => remember(plot));
      plot.on("plotly_restyle", () => remember(plot));
    }
  }).observe(document.body, { childList: true, subtree: true });
  return views;
})();
