"""The programs that move the bytes and measure."""
