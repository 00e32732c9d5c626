"""Operations that are fused or chunked for speed and memory."""
