"""The runner carries out one step on the device: it proposes, scores and verifies."""

from collections.abc import Callable, Sequence
from functools import partial
from mmap import PAGESIZE

import torch
from torch import Tensor

from runtime.budget import Capacity
from runtime.config import EngineConfig
from runtime.execution.drafter import ModelDrafter
from runtime.execution.plan import HEADER_ROWS, DeviceStep, Plan, Shape, write_table
from runtime.execution.sequences import Sequences, spread
from runtime.execution.streams import Stream
from runtime.execution.trees import Trees
from runtime.limits import BLOCK_TOKENS
from runtime.models.transformer import Transformer
from runtime.proposers.lookup import SharedAnswers, SuffixIndex
from runtime.request import Request
from runtime.sampling.report import read_reports
from runtime.sampling.verifier import Verifier
from runtime.step import ScheduledRequest, StepOutput, bucket

_MAPPED_AHEAD = 4096 // BLOCK_TOKENS


class Runner:
    """A runner is the executor for one config.

    No phase reads a tensor's value on the host, and phases meet only in fixed buffers, so that each
    can be captured as a CUDA graph.
    """

    def __init__(
        self,
        config: EngineConfig,
        capacity: Capacity,
        target: Transformer,
        draft: Transformer | None,
        arena: Tensor,
        stream: Stream,
    ) -> None:
        self._config, self._target, self._stream = config, target, stream
        self._sequences = Sequences(config.max_batch, capacity.context, stream)
        self._table_rows = HEADER_ROWS + 2 * -(-self._sequences.tokens.shape[1] // BLOCK_TOKENS)
        self._tables: dict[int, Tensor] = {}  # by bucket of entries
        split = capacity.target_blocks * target.footprint.block_bytes
        self._cache = target.view_cache(arena[:split])
        # These are the pools' blocks as bytes, and how many of each `map_block` has gone through.
        self._blocks, self._mapped = [arena[:split].view(-1, target.footprint.block_bytes)], [0, 0]
        self._answers = SharedAnswers() if config.lookup_across_requests else None
        self._draft = self._trees = None
        if draft:
            pool = arena[split:][: capacity.draft_blocks * draft.footprint.block_bytes]
            self._blocks.append(pool.view(-1, draft.footprint.block_bytes))
            vocabulary = target.shape.vocabulary
            self._draft = ModelDrafter(config, draft, pool, vocabulary, self._sequences)
            if config.tree_depth:
                pools = (target, self._cache), (draft, self._draft.cache)
                self._trees = Trees(self._sequences, *pools)
        self._hidden = arena.new_empty(
            bucket(config.prefill_chunk), target.shape.width, dtype=target.kernels.compute_dtype
        )
        self._verifier = Verifier(config, target, self._draft, self._sequences, self._trees)

    @torch.inference_mode()
    def launch(
        self, step: list[ScheduledRequest], propose_only: bool = False
    ) -> Callable[[], StepOutput]:
        """Start a step. With `propose_only` the target is skipped, and the tokens mean nothing."""
        stream, verifier = self._stream, self._verifier
        self._sequences.upload_new(step)
        shape = Shape.of(step, self._config.verify_chunk, stream.padded)
        now = DeviceStep(step, shape, self._upload(step, shape.entries))
        # Penalties and reports are worked out request by request, which no graph can replay.
        alike = not any(scheduled.request.params.per_request for scheduled in step)
        common = shape.entries, shape.k, shape.sampled, shape.filtered

        marks = [stream.mark()]
        if shape.draft.rows or shape.looks_up:
            key = "propose", *common, shape.draft, shape.drafting, shape.looks_up
            stream.run(key if alike else None, lambda: self._propose(now))
        marks.append(stream.mark())
        if not propose_only:
            stream.run(("score", shape.entries, shape.target), lambda: self._score(now))
        marks.append(stream.mark())
        reports: dict[int, list[Tensor]] = {}
        if shape.chunks and not propose_only:
            verify_key = ("verify", *common) if alike else None
            stream.run(verify_key, lambda: verifier.verify(now, self._hidden, reports))
        marks.append(stream.mark())

        result = verifier.result[: len(step), : shape.k + 2]
        wait = stream.fetch(
            [result, *(part for parts in reports.values() for part in parts)], marks
        )

        def output() -> StepOutput:
            (rows, *parts), (propose, score, verify) = wait()
            tokens = [row[1 : row[0] + 2] for row in rows.tolist()]
            read = read_reports(step, tokens, reports, parts)
            return StepOutput(tokens, (propose, score, verify), len(shape.chunks), read)

        return output

    def lookup(self, request: Request, k: int) -> tuple[int, Sequence[int]]:
        request.state = request.state or SuffixIndex()
        own = request.state.propose(request.tokens, k)
        if self._answers is None or request.salt:
            return own
        return max(own, self._answers.propose(request.tokens, k), key=lambda found: found[0])

    def learn(self, request: Request) -> None:
        """Let later requests copy from a finished one, unless it has a cache salt."""
        if self._answers is not None and not request.salt:
            self._answers.add(request.output)

    def map_block(self, ever_used: Sequence[int]) -> bool:
        """Have the system map a block that will be used soon. Return False if none is due.

        `ever_used` counts each pool's blocks that may hold KV. A page's first use is slow: in a
        virtual machine it can add a sixth to the time of a prefill.
        """
        for index, (blocks, used) in enumerate(zip(self._blocks, ever_used, strict=False)):
            block = max(self._mapped[index], used)
            if blocks.is_cpu and block < min(used + _MAPPED_AHEAD, len(blocks)):
                blocks[block, ::PAGESIZE] = 0
                self._mapped[index] = block + 1
                return True
        return False

    def _upload(self, step: list[ScheduledRequest], entries: int) -> Plan:
        table = write_table(step, entries, self._sequences.padding_slot)
        if not self._stream.padded:
            return Plan.of(self._stream.upload(table))
        if entries not in self._tables:
            self._tables[entries] = self._sequences.tokens.new_zeros(self._table_rows, entries)
        self._stream.write(self._tables[entries], table)
        return Plan.of(self._tables[entries])

    def _propose(self, step: DeviceStep) -> None:
        sequences, plan = self._sequences, step.plan
        if step.shape.looks_up:
            ahead = torch.arange(step.shape.k, device=plan.slot.device)
            positions = sequences.length[plan.slot][:, None] + ahead
            sequences.tokens[plan.slot[:, None], positions] = plan.lookup[:, : step.shape.k]
        nodes = self._draft.propose(step) if self._draft and step.shape.draft.rows else None
        if self._trees and step.shape.k:
            self._trees.plant(step, nodes)

    def _score(self, step: DeviceStep) -> None:
        """Run every prefill, decode and draft token of the step in one pass over the target."""
        sequences, plan, size = self._sequences, step.plan, step.shape.target
        first = sequences.length[plan.slot] - plan.uncomputed
        rows = spread(plan.rows + plan.k, size.rows)
        batch = sequences.batch(rows, plan.slot, first, plan.target_tables, size.longest)
        if self._trees:
            batch = self._trees.place(step, rows, batch)
        sampled = partial(self._verifier.sampled_rows, step)
        # A graph's shapes cannot depend on how many of its rows are sampled.
        prefills = not self._stream.padded and any(each.uncomputed > 1 for each in step.requests)
        self._hidden[: size.rows] = self._target.forward(batch, self._cache, sampled, prefills)
