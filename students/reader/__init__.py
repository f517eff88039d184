"""The instruction reader: a small network on a frozen sentence encoder, and a parser for quantities."""
