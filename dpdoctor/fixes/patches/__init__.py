"""One author of patches for each rule that has one."""

from dpdoctor.fixes.base import Author
from dpdoctor.fixes.patches import (
    autocast_dtype_lost,
    checkpoint_kept_on_gpu,
    input_on_gpu0,
    loss_is_a_vector,
    loss_on_output_device,
    unused_gathered_output,
    validation_with_gradients,
)

AUTHORS: dict[str, Author] = {
    "autocast-dtype-lost": autocast_dtype_lost.patches,
    "checkpoint-kept-on-gpu": checkpoint_kept_on_gpu.patches,
    "input-on-gpu0": input_on_gpu0.patches,
    "loss-is-a-vector": loss_is_a_vector.patches,
    "loss-on-output-device": loss_on_output_device.patches,
    "unused-gathered-output": unused_gathered_output.patches,
    "validation-with-gradients": validation_with_gradients.patches,
}
