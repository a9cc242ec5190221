"""Our families. Each uses only `msr_llm.parts`, and is registered in pyproject.toml as anyone's would be."""
