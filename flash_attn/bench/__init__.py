"""The benchmark behind `flash-attn bench`. Internal."""
