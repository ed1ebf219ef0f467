"""How models write reasoning and tool calls, as values. The parser and the grammars read the same ones."""
