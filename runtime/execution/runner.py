"""The runner carries out one step on the device: it proposes, scores and verifies."""

from collections.abc import Callable, Sequence
from mmap import PAGESIZE

import numpy as np
import torch
from torch import Tensor

from runtime.budget import Capacity
from runtime.config import EngineConfig
from runtime.execution.drafter import ModelDrafter
from runtime.execution.plan import Plan, Rows
from runtime.execution.pools import Pool
from runtime.execution.sequences import Sequences
from runtime.execution.streams import Stream
from runtime.execution.trees import Trees
from runtime.limits import BLOCK_TOKENS
from runtime.models.transformer import Transformer
from runtime.proposers.lookup import SharedAnswers, SuffixIndex
from runtime.request import Request
from runtime.sampling.report import read_reports
from runtime.sampling.verifier import Verifier
from runtime.step import ScheduledRequest, StepOutput

_MAPPED_AHEAD = 4096 // BLOCK_TOKENS


class Runner:
    """A runner is the executor for one config.

    No phase reads a tensor's value on the host, so on a GPU the host can run a step ahead.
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
        self.stream = stream
        self._sequences = Sequences(config.max_batch, capacity.context, stream)
        split = capacity.target_blocks * target.footprint.block_bytes
        self._pools = [Pool(target, arena[:split], stream, config.max_batch)]
        self._mapped = [0, 0]  # `map_block` has gone through this many blocks of each pool.
        self._answers = SharedAnswers() if config.lookup_across_requests else None
        self._draft = self._trees = None
        if draft:
            memory = arena[split:][: capacity.draft_blocks * draft.footprint.block_bytes]
            self._pools.append(Pool(draft, memory, stream, config.max_batch))
            vocabulary = target.shape.vocabulary
            self._draft = ModelDrafter(config, self._pools[1], vocabulary, self._sequences)
            if config.tree_depth:
                self._trees = Trees(self._sequences, *self._pools)
        self._verifier = Verifier(config, target, self._draft, self._sequences, self._trees)

    @torch.inference_mode()
    def launch(
        self, step: list[ScheduledRequest], propose_only: bool = False
    ) -> Callable[[], StepOutput]:
        """Start a step. With `propose_only` the target is skipped, and no token is picked."""
        stream, plan = self.stream, Plan.of(step)
        self._sequences.upload_new(step)
        self._pools[0].upload([each.request.target for each in step])
        chunks = [] if propose_only else self._verifier.lay_out(plan)

        marks = [stream.mark()]
        self._propose(plan)
        marks.append(stream.mark())
        hidden = None if propose_only else self._score(plan, [chunk.sources for chunk in chunks])
        marks.append(stream.mark())
        reports: dict[int, list[Tensor]] = {}
        results = [] if hidden is None else self._verifier.verify(plan, chunks, hidden, reports)
        marks.append(stream.mark())
        wait = stream.fetch([*results, *(x for parts in reports.values() for x in parts)], marks)

        def output() -> StepOutput:
            fetched, (propose, score, verify) = wait()
            rows = [row for result in fetched[: len(chunks)] for row in result.tolist()]
            tokens = [row[1 : row[0] + 2] for row in rows]
            read = read_reports(step, tokens, reports, fetched[len(chunks) :])
            return StepOutput(tokens, (propose, score, verify), len(chunks), read)

        return output

    @torch.inference_mode()
    def repeater(
        self, step: list[ScheduledRequest], propose_only: bool
    ) -> Callable[[], Callable[[], StepOutput]]:
        """Return a function that launches `step` again and again, from the same lengths."""
        self._sequences.upload_new(step)
        lengths = self._sequences.length.clone()

        @torch.inference_mode()
        def launch() -> Callable[[], StepOutput]:
            self._sequences.length.copy_(lengths)
            return self.launch(step, propose_only)

        return launch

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
        for index, (pool, used) in enumerate(zip(self._pools, ever_used, strict=False)):
            block = max(self._mapped[index], used)
            if pool.blocks.is_cpu and block < min(used + _MAPPED_AHEAD, len(pool.blocks)):
                pool.blocks[block, ::PAGESIZE] = 0
                self._mapped[index] = block + 1
                return True
        return False

    def _propose(self, plan: Plan) -> None:
        sequences, upload = self._sequences, self.stream.upload
        if copied := [token for each in plan.requests for token in each.lookup]:
            rows = Rows.of(np.array([len(each.lookup) for each in plan.requests]))
            slots = upload(plan.slot[rows.entry])
            positions = sequences.length[slots] + upload(rows.offset)
            sequences.tokens[slots, positions] = upload(np.array(copied, np.int32))
        nodes = None
        if self._draft and (plan.draft_rows.any() or (self._trees and plan.largest_k)):
            self._pools[1].upload([each.request.draft for each in plan.requests])
            nodes = self._draft.propose(plan) if plan.draft_rows.any() else None
        if self._trees and plan.largest_k:
            self._trees.plant(plan, nodes)

    def _score(self, plan: Plan, sampled: list[Tensor]) -> Tensor:
        """Run every prefill, decode and draft token of the step in one pass over the target."""
        rows, target = Rows.of(plan.rows + plan.k), self._pools[0]
        batch = self._sequences.batch(rows, plan.slot, -plan.uncomputed, target.tables)
        if self._trees and plan.largest_k:
            batch = self._trees.place(plan, rows, batch)
        prefills = not self.stream.overlaps and bool(plan.uncomputed.max() > 1)
        return target.forward(batch, sampled.copy, prefills)
