"""Back ends run programs. No model file knows which one."""
