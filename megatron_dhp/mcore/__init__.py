"""Our modules in Megatron's layers, and what Megatron needs to run on other devices and in older versions."""
