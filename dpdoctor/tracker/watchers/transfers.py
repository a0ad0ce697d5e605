"""Records tensors that reach a GPU from the host or from a file."""

from __future__ import annotations

import sys
import threading
import traceback
from typing import Any

import torch

from dpdoctor.backends.tensors import wrap_tensor_method
from dpdoctor.compat import frames
from dpdoctor.compat.patch import wrap
from dpdoctor.record.observations import Unpickling
from dpdoctor.strategies.registry import MODEL_PHASES
from dpdoctor.tracker.allocations import UPLOADED
from dpdoctor.tracker.session import Session
from dpdoctor.tracker.stack.bytecode import current_instruction
from dpdoctor.tracker.watchers.dropped_moves import DroppedMoves


def watch(session: Session, dropped: DroppedMoves) -> None:
    @session.shielded
    def copied(tensor: torch.Tensor, moved: torch.Tensor) -> None:
        if _left_the_host(tensor, moved):
            session.tag([moved], UPLOADED)
        elif session.trace.rank is not None and _changed_gpu(tensor, moved):
            session.tag([moved], "peer-copy")
        if not session.timed:
            dropped.moved(tensor, moved)

    @session.shielded
    def end_the_loss_at_a_fetch(tensor: torch.Tensor) -> None:
        """Accelerate's loader uploads a batch before it fetches, and in validation no backward pass came between."""
        is_upload = type(tensor) is torch.Tensor and tensor.is_cpu and threading.get_ident() == session.driver_thread
        frame = frames.user_frame() if is_upload else None
        if frame is not None and current_instruction(frame) == "FOR_ITER":
            session.afterwards("other")

    def move(original: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (session.light and not session.is_between_phases):
            return original(tensor, *args, **kwargs)
        if session.current.phase == "loss":
            end_the_loss_at_a_fetch(tensor)
        session.note_lines()
        moved = original(tensor, *args, **kwargs)
        if moved is not tensor and not session.light:
            copied(tensor, moved)
        return moved

    # The allocator cannot tell a copy from a result.
    for name in ("to", "cuda"):
        wrap_tensor_method(name)(move)

    @session.shielded
    def is_unpickling() -> bool:
        """Return whether it is pickle that calls `torch.load`, as it does for each storage, and record who asked."""
        stack = [
            frame for frame, _ in traceback.walk_stack(sys._getframe()) if not frames.is_ours(frame.f_code.co_filename)
        ]
        if stack[0].f_globals.get("__name__") != "torch.storage":
            return False
        in_c10d = [
            f.f_code.co_name for f in stack if f.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
        ]
        unpickling = Unpickling(frames.user_site(), in_c10d[-1] if in_c10d else None)
        if unpickling not in session.trace.observations.unpicklings:
            session.trace.observations.unpicklings.append(unpickling)
        return True

    # A checkpoint's tensors land on the GPU that they were saved from, and may stay there.
    @wrap(torch.serialization, "load", torch)
    def load(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not session.active or session.within("data", *MODEL_PHASES):
            return original(*args, **kwargs)
        with session.phase("unpickle" if is_unpickling() else "checkpoint"):
            return original(*args, **kwargs)


def _left_the_host(tensor: torch.Tensor, moved: object) -> bool:
    # Subclasses may run code of their own for every attribute.
    return type(moved) is torch.Tensor and not torch.nn.parameter.is_lazy(tensor) and tensor.is_cpu


def _changed_gpu(tensor: torch.Tensor, moved: Any) -> bool:
    is_plain = type(moved) is torch.Tensor and type(tensor) is torch.Tensor
    return is_plain and tensor.is_cuda and moved.is_cuda and tensor.get_device() != moved.get_device()
