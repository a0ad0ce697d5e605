"""The buffers of cuDNN's recurrent layers.

The formulas were derived from measurements of cuDNN 9.19 on Hopper. They leave out the alignment of
each part of a buffer, which adds up to a few kilobytes.
"""

from dataclasses import dataclass
from math import inf

GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
# PyTorch allocates this once a device, at the first training call with dropout, and never frees it.
DROPOUT_STATE_BYTES = 6_488_064

_HEADER_BYTES = 256
_MATMUL_BYTES_PER_CELL = 8 << 20
# One-way layers work out the input's share of the gates for this many steps at a time.
_STEPS_AT_ONCE = 256
# Vectors of the hidden size that each cell keeps of each row for the backward pass.
_SAVED_VECTORS = {"LSTM": 6, "GRU": 7, "RNN_TANH": 2, "RNN_RELU": 2}
_PERSISTENT_BACKWARD_VECTORS = {"LSTM": 12, "GRU": 14, "RNN_TANH": 9, "RNN_RELU": 9}
# (largest batch, steps)
_PIPELINE_LAGS = ((1, 32), (8, 16), (16, 8), (127, 4), (inf, 2))


@dataclass(frozen=True)
class Recurrence:
    """One call of `nn.LSTM`, `nn.GRU` or `nn.RNN`."""

    mode: str  # "LSTM", "GRU", "RNN_TANH" or "RNN_RELU"
    input_size: int
    hidden_size: int
    proj_size: int
    layers: int
    bidirectional: bool
    steps: int
    batch: int
    rows: int  # steps * batch, or fewer when packed
    packed: bool
    itemsize: int
    dropout: bool
    bfloat16: bool = False  # unlike float16, it never gets the persistent kernels

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def cells(self) -> int:
        return self.layers * self.directions

    @property
    def output_size(self) -> int:
        """Return the width of one direction's output."""
        return self.proj_size or self.hidden_size

    @property
    def gate_size(self) -> int:
        return GATES[self.mode] * self.hidden_size


def weight_buffer_bytes(rnn: Recurrence) -> int:
    """Return the size of the flat copy of all weights. It has room for both biases, even if the layer has none."""
    return (_matrix_elements(rnn) + rnn.cells * 2 * rnn.gate_size) * rnn.itemsize


def reserve_bytes(rnn: Recurrence) -> int:
    """Return the size of what a forward call in training mode keeps for the backward pass."""
    per_cell = _SAVED_VECTORS[rnn.mode] * rnn.hidden_size
    if rnn.proj_size:
        per_cell += rnn.hidden_size + rnn.proj_size
    # The last layer's output is the call's result, so it is not kept here too.
    per_row = rnn.cells * per_cell - rnn.directions * rnn.hidden_size
    mask_bits = rnn.steps * rnn.batch * rnn.output_size * rnn.directions**2 * (rnn.layers - 1)
    return _HEADER_BYTES + rnn.rows * per_row * rnn.itemsize + (mask_bits // 8 if rnn.dropout else 0)


def workspace_bytes(rnn: Recurrence, training: bool) -> int:
    """Return the size of a forward call's workspace."""
    return _workspace_bytes(rnn, training, _is_persistent(rnn, backward=False))


def backward_workspace_bytes(rnn: Recurrence) -> int:
    """Return the size of the workspace of each backward call. There is one for the data and one for the weights."""
    return _workspace_bytes(rnn, True, _is_persistent(rnn, backward=True))


def _is_persistent(rnn: Recurrence, backward: bool) -> bool:
    """Return whether PyTorch asks for kernels that hold the weights on the chip (`get_algo` in RNN.cpp)."""
    if rnn.packed or rnn.proj_size or rnn.bfloat16 or rnn.itemsize == 8:
        return False
    is_gated = GATES[rnn.mode] > 1
    widest = (128 if is_gated else 256) if backward else (192 if is_gated else 384)
    if rnn.hidden_size <= widest:
        return True
    return (
        rnn.itemsize == 2
        and rnn.cells == 1
        and rnn.mode != "GRU"
        and rnn.hidden_size <= 1024
        and rnn.hidden_size % 128 == rnn.input_size % 128 == rnn.batch % 8 == 0
        and rnn.batch <= 128
        and (is_gated or rnn.batch < 96 or rnn.hidden_size < 896)
    )


def _workspace_bytes(rnn: Recurrence, training: bool, persistent: bool) -> int:
    scratch = _forward_scratch(rnn, training, persistent)
    if training:
        scratch = max(scratch, _backward_scratch(rnn, persistent))
    elements = _matrix_elements(rnn) + _reordered_elements(rnn) + scratch
    length_bytes = 0 if rnn.packed else 8 * rnn.batch
    return _HEADER_BYTES + rnn.cells * _MATMUL_BYTES_PER_CELL + length_bytes + elements * rnn.itemsize


def _matrix_elements(rnn: Recurrence) -> int:
    inputs = rnn.input_size + (rnn.layers - 1) * rnn.directions * rnn.output_size
    recurrent = rnn.gate_size * rnn.output_size + rnn.proj_size * rnn.hidden_size
    return rnn.directions * rnn.gate_size * inputs + rnn.cells * recurrent


def _reordered_elements(rnn: Recurrence) -> int:
    """Count the elements that sorting an unpacked batch copies: input, output, and first and last states."""
    if rnn.packed:
        return 0
    state = rnn.output_size + (rnn.hidden_size if rnn.mode == "LSTM" else 0)
    return rnn.rows * (rnn.input_size + rnn.directions * rnn.output_size) + 2 * rnn.cells * rnn.batch * state


def _state_vectors(rnn: Recurrence, persistent: bool, recurrent_vectors: int) -> int:
    """Count the vectors of the hidden size that each cell needs for each sequence during one step."""
    cell_states = 2 if rnn.mode == "LSTM" else 0
    if persistent:
        return cell_states + 2 + rnn.bidirectional
    return cell_states + recurrent_vectors + 2 * rnn.bidirectional


def _forward_scratch(rnn: Recurrence, training: bool, persistent: bool) -> int:
    gates = GATES[rnn.mode]
    row_vectors = rnn.directions * (bool(rnn.proj_size) + 2 * rnn.bidirectional)
    if persistent:
        row_vectors += 4 * gates
    if training and rnn.dropout and not rnn.bidirectional:
        row_vectors += 1
    gate_rows = rnn.rows if rnn.bidirectional or persistent else min(rnn.rows, _STEPS_AT_ONCE * rnn.batch)
    vectors = rnn.rows * row_vectors + gate_rows * rnn.directions * gates
    vectors += rnn.cells * rnn.batch * _state_vectors(rnn, persistent, recurrent_vectors=gates)
    return vectors * rnn.hidden_size


def _backward_scratch(rnn: Recurrence, persistent: bool) -> int:
    row_vectors = rnn.directions if rnn.proj_size else 0
    if persistent:
        row_vectors += _PERSISTENT_BACKWARD_VECTORS[rnn.mode]
    vectors = rnn.rows * row_vectors + _output_gradient_vectors(rnn, persistent)
    vectors += rnn.cells * rnn.batch * _state_vectors(rnn, persistent, recurrent_vectors=1)
    input_gradients = rnn.rows * rnn.directions**2 * max(rnn.input_size, rnn.hidden_size)
    return vectors * rnn.hidden_size + input_gradients + _reordered_elements(rnn)


def _output_gradient_vectors(rnn: Recurrence, persistent: bool) -> int:
    """Count the vectors of the hidden size that carry gradients from one layer to the one below."""
    if rnn.bidirectional or persistent or rnn.layers == 1:
        return rnn.rows * rnn.directions * min(rnn.layers, 2)
    # One-way layers run as a pipeline, each a few steps behind the next, so a ring buffer is enough.
    lag = next(steps for most, steps in _PIPELINE_LAGS if rnn.batch <= most)
    if rnn.steps >= 128:
        lag = max(lag, 8)
    elif rnn.steps <= 32:
        lag = min(lag, 4)
    return min(rnn.rows, rnn.batch * (lag * rnn.layers + max(lag, 8)))
