"""The names that choose a block kernel. Importing them loads no torch."""

KERNEL_NAMES = ("auto", "flash3", "te", "torch-cudnn", "flash2", "torch-flash", "torch-efficient", "npu", "cpu")
