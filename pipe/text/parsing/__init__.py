"""These modules split an answer into reasoning, content and tool calls."""
