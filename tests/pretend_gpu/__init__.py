"""A pretend GPU, on which a CPU build of torch takes Eddyline's CUDA branches. It is no evidence of speed.

Its tensors say that they are on a GPU and follow CUDA's autocast rules, while a CPU computes their values. It refuses
to mix them with CPU tensors, and counts the host's waits for the device and the bytes that are alive on it. It knows
nothing of NCCL, of cuDNN's kernels and workspace, of compilation, or of the replay of a CUDA graph.

It changes torch for the whole process, so its tests run by themselves:

    pytest -p tests.pretend_gpu.plugin tests/pretend_gpu
"""
