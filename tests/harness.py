"""Runs calls on one backend, with each operand in a chosen layout between guard bytes."""

import checker
import formats
import numpy as np
import pytest

import cublas_grouped as cg

GUARD = 256  # bytes of 0xff, which are NaN in every type
FORMS = ("rows", "k", "columns", "batch")
LAYOUTS = ("plain", "padded", "column", "odd pitch", "offset", "byte offset", "strided", "reversed")


def _arrange(shape, size, layout):
    """The byte offset of the first element, the strides, and the bytes spanned."""
    if layout == "column" and len(shape) > 1:
        offset, strides, span = _arrange((*shape[:-2], shape[-1], shape[-2]), size, "padded")
        return offset, (*strides[:-2], strides[-1], strides[-2]), span
    step = size * (3 if layout == "strided" else 1)
    pitch = shape[-1] * step
    pitch = {"padded": (pitch // 16 + 2) * 16, "odd pitch": pitch + size}.get(layout, pitch)
    strides = [step]
    for extent in shape[-2::-1]:
        strides.insert(0, pitch)
        pitch *= extent
    offset = {"offset": size, "byte offset": 1}.get(layout, 0)
    if layout == "reversed" and 0 not in shape:
        offset = sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        return offset, tuple(-stride for stride in strides), pitch
    return offset, tuple(strides), pitch + offset


class Placed:
    """`array` holds `values`, in CuPy if `on_gpu` and otherwise in NumPy."""

    def __init__(self, values, layout, on_gpu):
        self.shape, self.dtype, self.on_gpu = values.shape, values.dtype, on_gpu
        offset, self.strides, span = _arrange(self.shape, self.dtype.itemsize, layout)
        self.offset = GUARD + offset
        self.before = np.full(span + 2 * GUARD, 0xFF, np.uint8)
        self._within(self.before)[...] = values
        if on_gpu:
            import cupy

            self.memory = cupy.asarray(self.before)
            start = self.memory.data + self.offset
            self.array = cupy.ndarray(self.shape, self.dtype, start, self.strides)
        else:
            self.memory = self.before.copy()
            self.array = self._within(self.memory)

    def _within(self, memory):
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)

    def set(self, values):
        self._within(self.before)[...] = values
        self.memory.set(self.before) if self.on_gpu else np.copyto(self.memory, self.before)

    def assert_unchanged(self):
        assert np.array_equal(fetch(self.memory), self.before)

    def result(self):
        """The present values, after checking that no byte around them has changed."""
        now = fetch(self.memory).copy()
        values = self._within(now).copy()
        self._within(now)[...] = self._within(self.before)
        assert np.array_equal(now, self.before), "bytes outside out were written"
        return values


def fetch(array):
    return array if isinstance(array, np.ndarray) else array.get()


def nans(shape, dtype):
    return np.full(shape, np.nan).astype(dtype)


def integers(shapes, dtype=checker.F32):
    """Small enough for exact sums."""
    rng = np.random.default_rng(0)
    return [sample(rng, shape, dtype, exact=True) for shape in shapes]


def sample(rng, shape, dtype, exact=False):
    if dtype in (checker.C64, checker.C128):
        real, imaginary = (sample(rng, shape, np.finfo(dtype).dtype, exact) for _ in range(2))
        return (real + 1j * imaginary).astype(dtype)
    values = rng.integers(-3, 4, shape) if exact else rng.standard_normal(shape, np.float32)
    return (values * (np.pi if dtype == checker.F64 and not exact else 1)).astype(dtype)


class Runner:
    def __init__(self, backend):
        self.backend = backend
        self.on_gpu = backend != "cpu"
        self.reseed(0)

    def reseed(self, seed):
        self.rng = np.random.default_rng(seed)

    def place(self, values, layout="plain"):
        return Placed(np.asarray(values), layout, self.on_gpu)

    def put(self, values, layout="plain"):
        return self.place(values, layout).array

    def poison_pool(self, nbytes):
        """Fresh pages read as zero, which would hide rows that nothing wrote."""
        if self.on_gpu:
            self.put(np.full(max(nbytes - 2 * GUARD, 0), 0xFF, np.uint8))

    def ragged(self, *args, refused=False, **options):
        """`refused` says that hopper leaves this call to another backend."""
        if refused and self.backend == "hopper":
            with pytest.raises(cg.BackendError, match="hopper"):
                cg.ragged_matmul(*args, backend="hopper", **options)
            return cg.ragged_matmul(*args, **options)
        return cg.ragged_matmul(*args, backend=self.backend, **options)

    def grouped(self, *args, refused=False, function=cg.grouped_gemm, **options):
        """Likewise. `function` may also be `plan`."""
        if refused and self.backend == "hopper":
            with pytest.raises(cg.BackendError, match="hopper"):
                function(*args, backend="hopper", **options)
            return function(*args, **options)
        return function(*args, backend=self.backend, **options)

    def _judge(self, got, expected, exact, options):
        if exact:
            checker.assert_exact(got, expected[0])
        else:
            checker.assert_close(got, *expected, tf32=options.get("precision") == "tf32")

    def check_ragged(self, sizes, k, n, dtype, **options):
        """Multiplies small integers and then random numbers, and judges both results.

        The `form` is that of a layer from k to n features: "rows" is x @ w, "columns" the same
        transposed, "k" the gradient x.T @ dy, and "batch" has `sizes[0]` rows in each group.
        `a` and `b` name the layouts of x and of w or dy. `out` and `bias` are absent by default.
        """
        for exact in True, False:
            self._check_ragged(sizes, k, n, dtype, exact, **options)

    def _check_ragged(
        self, sizes, k, n, dtype, exact, *, form="rows", a="plain", b="plain", out=None, bias=None,
        first=0, after=0, b_dtype=None, result=None, bias_dtype=None, host_sizes=False, **options,
    ):  # fmt: skip
        offsets = np.cumsum([first, *sizes])
        groups, beta = len(sizes), options.get("beta", 0)
        rows = (groups, sizes[0]) if form == "batch" else (offsets[-1] + after,)
        shape = (groups, k, n) if form == "k" else (*rows, n)
        if result:
            options["out_dtype"] = result
        result = result or dtype
        x = sample(self.rng, (*rows, k), dtype, exact)
        w = sample(self.rng, (*rows, n) if form == "k" else (groups, k, n), b_dtype or dtype, exact)
        old = sample(self.rng, shape, result, exact) if beta else nans(shape, result)
        shift = sample(self.rng, (groups, n), bias_dtype or dtype, exact) if bias else None

        terms = {"alpha": options.get("alpha", 1), "beta": beta, "old": old, "bias": shift}
        if form == "batch":
            expected = checker.stacked_reference(zip(x, w, strict=True), shape, **terms)
        else:
            x[:first] = x[offsets[-1] :] = np.nan
            if form == "k":
                w[:first] = w[offsets[-1] :] = np.nan
                expected = checker.gradient_reference(x, w, offsets, **terms)
            else:
                w[np.equal(sizes, 0)] = np.nan
                expected = checker.ragged_reference(x, w, offsets, **terms)
            values = offsets if first else np.array(sizes, np.int32)
            given = values.tolist() if host_sizes else self.put(values)
            options["offsets" if first else "group_sizes"] = given

        inputs = [self.place(x, a), self.place(w, b)]
        if bias:
            inputs.append(self.place(shift, bias))
            options["bias"] = inputs[-1].array
        target = out and self.place(old, out)
        left, right, written = inputs[0].array, inputs[1].array, out and target.array
        if form == "k":
            left = left.T
        elif form == "columns":
            left, right, written = right.swapaxes(1, 2), left.T, out and written.T
        self.poison_pool(old.nbytes)
        returned = self.ragged(left, right, out=written, **options)

        assert returned is written if out else returned.flags.c_contiguous
        got = target.result() if out else fetch(returned.T if form == "columns" else returned)
        assert got.dtype == result
        self._judge(got, expected, exact, options)
        for placed in inputs:
            placed.assert_unchanged()

    def check_list(self, shapes, dtype, **options):
        """As `check_ragged`, for products of the given (m, n, k)."""
        for exact in True, False:
            self._check_list(shapes, dtype, exact, **options)

    def _check_list(
        self, shapes, dtype, exact, *, a="plain", b="plain", out=None, bias=None, result=None,
        **options,
    ):  # fmt: skip
        def each(name, default):
            return np.broadcast_to(options.get(name, default), len(shapes))

        def stored(matrices, name):
            flips = np.broadcast_to(np.array(options.get(name, False), object), len(shapes))
            pairs = zip(matrices, flips, strict=True)
            return [x.conj().T if flip == "H" else x.T if flip else x for x, flip in pairs]

        alphas, betas = each("alpha", 1), each("beta", 0)
        lefts = [sample(self.rng, (m, k), dtype, exact) for m, _, k in shapes]
        rights = [sample(self.rng, (k, n), dtype, exact) for _, n, k in shapes]
        shifts = [sample(self.rng, n, dtype, exact) if bias else None for _, n, _ in shapes]
        olds = [
            sample(self.rng, (m, n), result or dtype, exact)
            if beta
            else nans((m, n), result or dtype)
            for (m, n, _), beta in zip(shapes, betas, strict=True)
        ]
        targets = out and [self.place(old, out) for old in olds]
        returned = self.grouped(
            [self.put(x, a) for x in stored(lefts, "trans_a")],
            [self.put(x, b) for x in stored(rights, "trans_b")],
            out=out and [target.array for target in targets],
            bias=bias and [self.put(shift, bias) for shift in shifts],
            out_dtype=result,
            **options,
        )
        assert len(returned) == len(shapes)
        for i, array in enumerate(returned):
            assert array is targets[i].array if out else array.flags.c_contiguous
            got = targets[i].result() if out else fetch(array)
            assert got.dtype == (result or dtype)
            expected = checker.reference(
                lefts[i], rights[i], alphas[i], betas[i], olds[i], shifts[i]
            )
            self._judge(got, expected, exact, options)

    def check_quantized(self, format, sizes, k, n, dtype, **options):
        """As `check_ragged`, for its first form."""
        for exact in True, False:
            self._check_quantized(format, sizes, k, n, dtype, exact, **options)

    def _check_quantized(
        self, format, sizes, k, n, dtype, exact, *, a="plain", out=None, bias=False, first=0,
        after=0, result=None, host_sizes=False, **options,
    ):  # fmt: skip
        offsets, rng = np.cumsum([first, *sizes]), self.rng
        codes, scales = formats.draw(rng, format, len(sizes), k, n, exact)
        x = sample(rng, (offsets[-1] + after, k), dtype, exact)
        x[:first] = x[offsets[-1] :] = np.nan
        shape, result = (len(x), n), result or dtype
        old = sample(rng, shape, result, exact) if options.get("beta") else nans(shape, result)
        shift = sample(rng, (len(sizes), n), dtype, exact) if bias else None
        values = formats.values(codes, scales, format)
        if not (
            self.backend in ("hopper", "portable") and format == "fp6_e3m2" and dtype.itemsize == 2
        ):  # scaled sums
            values = values.astype(dtype)
        expected = checker.ragged_reference(x, values, offsets, old=old, bias=shift, **options)

        target = out and self.place(old, out)
        operands = self.put(x, a), formats.weights_of(self.put, codes, scales, format)
        options["offsets"] = offsets.tolist() if host_sizes else self.put(offsets)
        options |= {"bias": self.put(shift) if bias else None, "out_dtype": result}
        self.poison_pool(old.nbytes)
        got = self.ragged(*operands, out=out and target.array, **options)
        got = target.result() if out else fetch(got)
        assert got.dtype == result
        self._judge(got, expected, exact, options)
