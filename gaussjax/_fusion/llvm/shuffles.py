"""Transposes held in registers."""

from collections.abc import Sequence

from gaussjax._fusion.llvm.values import Value


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """Transpose each of the n × n blocks that lie side by side in n vectors, n a power of two."""
    vectors, width = list(vectors), vectors[0].width
    half = len(vectors) // 2
    while half:  # swap the off-diagonal quarters of ever smaller blocks
        low = [width + lane - half if lane & half else lane for lane in range(width)]
        high = [width + lane if lane & half else lane + half for lane in range(width)]
        for i in range(len(vectors)):
            if not i & half:
                a, b = vectors[i], vectors[i + half]
                vectors[i], vectors[i + half] = (
                    a.code.shuffle(a, b, low),
                    a.code.shuffle(a, b, high),
                )
        half //= 2
    return vectors


def joined(pieces: Sequence[Value]) -> Value:
    """Equally wide vectors, or scalars, end to end."""
    first = pieces[0]
    code, width = first.code, first.width * len(pieces)
    if len(pieces) == 1:
        return first
    if first.width == 1:
        vector = code.constant(0, first.dtype, width)
        for lane, piece in enumerate(pieces):
            vector = vector.like(f"insertelement {vector}, {piece}, i32 {lane}")
        return vector
    pairs = zip(pieces[::2], [*pieces[1::2], first], strict=False)
    whole = joined([code.shuffle(a, b, range(2 * first.width)) for a, b in pairs])
    return whole if whole.width == width else code.shuffle(whole, whole, range(width))
