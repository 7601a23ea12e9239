"""The vector instructions of the fused lookup, as Numba intrinsics that write LLVM IR.

The arithmetic is FBGEMM's, operation for operation, so that the answers have the same bits:

    integer rows   total = fma(code, scale * weight, total + bias * weight)
    float rows     total = fma(value, weight, total)
    the output     total * factor, with ties rounded to even for FP16, and away from zero for BF16
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardplan._schema import BITS, OUTPUT_BYTES, DataType, OutputType, scale_bias_bytes

#: How many rows ahead of the one that is being added are fetched from memory.
LOOKAHEAD = 16
# A row is added in strips of these many columns, the widest first. 64 sums fill half of AVX2's
# registers. No strip reaches past its row, so a buffer needs no padding.
_STRIPS = (64, 32, 16, 8, 4, 2, 1)
_CACHE_LINE_BYTES = 64
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_HALF, _FLOAT, _Vector = ir.HalfType(), ir.FloatType(), ir.VectorType


@intrinsic(prefer_literal=True)
def pool_bag(
    _: Any,
    data_type: Any,
    rows: Any,
    weights: Any,
    start: Any,
    stop: Any,
    factor: Any,
    columns: Any,
    out: Any,
    at: Any,
    form: Any,
) -> Any:
    """Adds up the rows at the addresses `rows[start:stop]` into elements of `out`.

    `data_type` is a constant. `rows` goes on for `LOOKAHEAD` more. `weights` is None, or has a
    weight beside each row. `columns` says how many of a row's to skip, and how many to add. `out`
    is bytes, and `at` counts its elements. `form` is an index in `OutputType`, and whether whole
    cache lines are to be written past the cache.
    """
    stored, kinds = DataType(data_type.literal_value), (rows, weights, out)

    def write(context: Any, b: Any, _: Any, arguments: Any) -> None:
        _, rows, weights, start, stop, factor, columns, out, at, form = arguments
        skipped, width = cgutils.unpack_tuple(b, columns, 2)
        code = _Code(context, b)
        rows = code.data(kinds[0], rows, start, b.add(stop, _I64(LOOKAHEAD)))
        weights = None if kinds[1] == types.none else code.data(kinds[1], weights, start, stop)
        done = cgutils.alloca_once_value(b, _I64(0))
        for lanes in (lanes for lanes in _STRIPS if lanes * BITS[stored] >= 8):
            with cgutils.for_range(b, b.udiv(b.sub(width, b.load(done)), _I64(lanes))):
                column = b.load(done)
                read = b.add(skipped, column)
                total = cgutils.alloca_once_value(b, _Vector(_FLOAT, lanes)(0.0))
                with cgutils.for_range(b, stop, start) as loop:
                    ahead = code.item(rows, b.add(loop.index, _I64(LOOKAHEAD)))
                    code.prefetch_strip(stored, ahead, read, lanes)
                    weight = _FLOAT(1.0) if weights is None else code.item(weights, loop.index)
                    row = code.item(rows, loop.index)
                    b.store(code.add_strip(b.load(total), stored, row, read, weight), total)
                result = b.fmul(b.load(total), code.splat(factor, lanes))
                code.store(
                    result, kinds[2], out, b.add(at, column), *cgutils.unpack_tuple(b, form, 2)
                )
                b.store(b.add(column, _I64(lanes)), done)

    whole, real = types.int64, types.float32
    arguments = data_type, rows, weights, whole, whole, real, columns, out, whole, form
    return types.none(*arguments), write


@intrinsic
def take_next(_: Any, counter: Any) -> Any:
    """Adds 1 to `counter[0]` atomically, and gives what it was. On x86 this also completes the
    thread's writes past the cache."""

    def write(context: Any, b: Any, _: Any, arguments: Any) -> Any:
        first = _Code(context, b).data(counter, arguments[0], _I64(0), _I64(1))
        return b.atomic_rmw("add", first, _I64(1), "seq_cst")

    return types.int64(counter), write


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Starts to fetch the cache line at an address."""
    return types.none(types.int64), lambda context, b, _, given: _Code(context, b).prefetch(*given)


@intrinsic
def select(_: Any, condition: Any, first: Any, second: Any) -> Any:
    """`first if condition else second`, with no branch for the processor to mispredict."""

    def write(_: Any, b: Any, __: Any, arguments: Any) -> Any:
        chosen = b.select(*arguments)
        chosen.set_metadata("unpredictable", b.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), write


@intrinsic
def pointer_to(_: Any, address: Any) -> Any:
    """An address as a pointer."""

    def write(context: Any, b: Any, _: Any, arguments: Any) -> Any:
        return b.inttoptr(arguments[0], _I8.as_pointer())

    return types.voidptr(types.int64), write


class _Code:
    """Writes instructions. Its methods take and give LLVM's values, and addresses are integers."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context, self._b = context, builder
        triple, _, features = context.codegen().magic_tuple()
        # Without F16C, LLVM would call conversion routines that Numba does not have.
        self._has_halves = "+f16c" in features or not triple.startswith("x86")

    def data(self, kind: Any, array: Any, start: Any, stop: Any) -> Any:
        """An array's first element. Under NUMBA_BOUNDSCHECK=1, it must have `[start:stop]`."""
        array = self._context.make_array(kind)(self._context, self._b, array)
        for edge in (start, stop) if self._context.enable_boundscheck else ():
            cgutils.do_boundscheck(self._context, self._b, edge, self._b.add(array.nitems, _I64(1)))
        return array.data

    def item(self, data: Any, index: Any) -> Any:
        return self._b.load(self._b.gep(data, [index]))

    def splat(self, scalar: Any, lanes: int) -> Any:
        one = self._b.insert_element(_Vector(scalar.type, 1)(None), scalar, _I32(0))
        return self._pick(one, [0] * lanes)

    def prefetch_strip(self, stored: DataType, row: Any, column: Any, lanes: int) -> None:
        start, size = self._strip(stored, row, column), lanes * BITS[stored] // 8
        for offset in (*range(-scale_bias_bytes(stored), size - 4, _CACHE_LINE_BYTES), size - 1):
            self.prefetch(self._b.add(start, _I64(offset)))

    def prefetch(self, address: Any) -> None:
        line = self._b.inttoptr(address, _I8.as_pointer())
        self._call("llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    def add_strip(self, total: Any, stored: DataType, row: Any, column: Any, weight: Any) -> Any:
        b, lanes, bits = self._b, total.type.count, BITS[stored]
        strip, fma = self._strip(stored, row, column), f"llvm.fma.v{lanes}f32"
        if not scale_bias_bytes(stored):
            values = self._load(strip, _FLOAT if bits == 32 else _I16, lanes)
            values = values if bits == 32 else self._from_half(values)
            return self._call(fma, total.type, values, self.splat(weight, lanes), total)
        header = b.fmul(self._from_half(self._load(row, _I16, 2)), self.splat(weight, 2))
        scale, bias = self._pick(header, [0] * lanes), self._pick(header, [1] * lanes)
        codes = b.sitofp(self._codes(strip, bits, lanes), total.type)
        return self._call(fma, total.type, codes, scale, b.fadd(total, bias))

    def store(
        self, values: Any, kind: Any, out: Any, at: Any, output_type: Any, streams: Any
    ) -> None:
        b, rounding = self._b, {OutputType.FP16: self._to_half, OutputType.BF16: self._to_bfloat}
        for number, name in enumerate(OutputType):
            with b.if_then(b.icmp_signed("==", output_type, _I64(number))):
                result = rounding[name](values) if name in rounding else values
                start = b.mul(at, _I64(OUTPUT_BYTES[name]))
                size = OUTPUT_BYTES[name] * values.type.count
                target = b.gep(self.data(kind, out, start, b.add(start, _I64(size))), [start])
                self._write(result, b.bitcast(target, result.type.as_pointer()), size, streams)

    def _write(self, vector: Any, target: Any, size_bytes: int, streams: Any) -> None:
        b, line = self._b, _CACHE_LINE_BYTES
        beside = b.and_(b.ptrtoint(target, _I64), _I64(line - 1)) if size_bytes >= line else _I64(1)
        with b.if_else(b.and_(streams, b.icmp_signed("==", beside, _I64(0)))) as (past, through):
            with past:
                hint = b.module.add_metadata([_I32(1)])
                b.store(vector, target, align=line).set_metadata("nontemporal", hint)
            with through:
                b.store(vector, target, align=1)

    def _strip(self, stored: DataType, row: Any, column: Any) -> Any:
        before = self._b.lshr(self._b.mul(column, _I64(BITS[stored])), _I64(3))
        return self._b.add(row, self._b.add(before, _I64(scale_bias_bytes(stored))))

    def _codes(self, strip: Any, bits: int, lanes: int) -> Any:
        """Packed integers, lowest bits first, as 32-bit ones."""
        per_word = 1 if bits == 8 else min(lanes, 32 // bits)
        words = self._load(strip, ir.IntType(per_word * bits), lanes // per_word)
        words = self._b.zext(words, _Vector(_I32, lanes // per_word))
        codes = self._pick(words, [lane // per_word for lane in range(lanes)])
        shifts = codes.type([lane % per_word * bits for lane in range(lanes)])
        return self._b.and_(self._b.lshr(codes, shifts), codes.type(2**bits - 1))

    def _to_bfloat(self, values: Any) -> Any:
        b, words = self._b, _Vector(_I32, values.type.count)
        upper = b.lshr(b.add(b.bitcast(values, words), words(0x8000)), words(16))
        return b.trunc(upper, _Vector(_I16, words.count))

    def _from_half(self, halves: Any) -> Any:
        b, lanes = self._b, halves.type.count
        words, floats = _Vector(_I32, lanes), _Vector(_FLOAT, lanes)
        if self._has_halves:
            return b.fpext(b.bitcast(halves, _Vector(_HALF, lanes)), floats)
        size = b.and_(b.zext(halves, words), words(0x7FFF))
        finite = b.icmp_unsigned("<", size, words(0x7C00))
        rebiased = b.add(
            b.shl(size, words(13)), b.select(finite, words(112 << 23), words(224 << 23))
        )
        subnormal = b.bitcast(b.fmul(b.sitofp(size, floats), floats(2.0**-24)), words)
        result = b.select(b.icmp_unsigned("<", size, words(0x400)), subnormal, rebiased)
        return b.bitcast(b.or_(result, b.and_(b.sext(halves, words), words(1 << 31))), floats)

    def _to_half(self, values: Any) -> Any:
        b, words = self._b, _Vector(_I32, values.type.count)
        if self._has_halves:
            return b.fptrunc(values, _Vector(_HALF, words.count))
        size = b.and_(b.bitcast(values, words), words(0x7FFFFFFF))
        odd = b.and_(b.lshr(size, words(13)), words(1))
        result = b.lshr(b.add(b.add(size, words(0xFFF - (112 << 23))), odd), words(13))
        # Adding 0.5 rounds to a multiple of 2^-24, which is the step of FP16's subnormals.
        raised = b.bitcast(b.fadd(b.bitcast(size, values.type), values.type(0.5)), words)
        for comparison, limit, special in (
            ("<", 113 << 23, b.sub(raised, words(126 << 23))),
            (">=", 143 << 23, words(0x7C00)),  # infinity
            (">", 255 << 23, words(0x7E00)),  # NaN
        ):
            result = b.select(b.icmp_unsigned(comparison, size, words(limit)), special, result)
        sign = b.and_(b.lshr(b.bitcast(values, words), words(16)), words(0x8000))
        return b.trunc(b.or_(result, sign), _Vector(_I16, words.count))

    def _load(self, address: Any, element: Any, count: int) -> Any:
        return self._b.load(
            self._b.inttoptr(address, _Vector(element, count).as_pointer()), align=1
        )

    def _pick(self, vector: Any, lanes: list[int]) -> Any:
        return self._b.shuffle_vector(vector, vector, _Vector(_I32, len(lanes))(lanes))

    def _call(self, name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return self._b.call(cgutils.get_or_insert_function(self._b.module, kind, name), operands)
