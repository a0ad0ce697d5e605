"""Makes the virtual GPUs answer to everything that a script can ask of CUDA.

Underneath they are torch's PrivateUse1 back end. These modules, with `kernels` and `tensors`, are where
the simulator leans on torch's private names.
"""
