"""Random operators that move, select or resample elements."""

import math

import numpy as np

from .builder import Value
from .common import require
from .layers import LayerGenerator


class MovementGenerator(LayerGenerator):
    def add_concat(self, x):
        axis = self.choose_axis(x)
        candidates = [
            y for y in self.values if y.rank == x.rank and y.replace_axis(axis, bool) == x.replace_axis(axis, bool)
        ]
        parts = [x, *self.random.choices(candidates, k=self.random.choice([0, 1, 1, 1, 1, 2, 2, 3]))]
        self.random.shuffle(parts)
        shapes = [
            (*s[:axis], sum(part.shapes[i][axis] for part in parts), *s[axis + 1 :]) for i, s in enumerate(x.shapes)
        ]
        return self.emit("Concat", parts, shapes, axis=axis - self.random.choice([0, x.rank]))

    def add_split(self, x):
        size = x.require_static_size(axis := self.choose_axis(x))
        cuts = {
            self.random.choice([size // 2, 8, 16, self.random.randrange(size)])
            for _ in range(self.random.randint(1, 2))
        }
        sizes = np.diff([0, *sorted(cut for cut in cuts if 0 < cut < size), size]).tolist()
        shapes = [x.replace_axis(axis, lambda _, part=part: part) for part in sizes]
        return self.random.choice(self.emit_many("Split", [x, self.create_integers(sizes)], shapes, axis=axis))

    def add_slice(self, x):
        choose, axes = self.random.choice, list({self.choose_axis(x) for _ in range(self.random.randint(1, 2))})
        slices, result = [], x
        for axis in axes:
            step = choose([1] * 6 + [2, 3, -1, -2])
            bounds = (
                (choose([0, 0, 1, 3, 8, 16, -3]), choose([10**6, 10**6, -1, 5, 8, 16, 24]))
                if step > 0
                else (choose([-1, -1, 4]), choose([-(10**6), 0]))
            )
            slices.append((*bounds, step))
            result = Value("", result.replace_axis(axis, lambda size: len(range(size)[slice(*slices[-1])])))
        starts, ends, steps = zip(*slices)
        return self.emit("Slice", [x, *map(self.create_integers, (starts, ends, axes, steps))], result.shapes)

    def add_gather(self, x):
        axis = self.choose_axis(x)
        size = min(shape[axis] for shape in x.shapes)
        indices = self.numpy_random.integers(-size, size, self.random.choice([(), (1,), (3,), (size,), (2, 4)]))
        require(x.rank + indices.ndim <= 6)
        shapes = [(*s[:axis], *indices.shape, *s[axis + 1 :]) for s in x.shapes]
        return self.emit("Gather", [x, self.create_integers(indices)], shapes, axis=axis)

    def add_pad(self, x):
        require(x.rank)
        mode = self.random.choice(["constant"] * 4 + ["reflect", "edge", "wrap"])
        first_axis, low = (
            self.random.choice([2, 2, 2, 1, 0]),
            -1 if mode == "constant" and self.random.random() < 0.2 else 0,
        )
        pads = [self.random.randint(low, 2) if axis >= first_axis else 0 for axis in [*range(x.rank)] * 2]
        require(
            all(size > (2 if axis >= first_axis else 0) for s in x.shapes for axis, size in enumerate(s))
            or (mode, low) == ("constant", 0)
        )
        shapes = [[size + pads[axis] + pads[x.rank + axis] for axis, size in enumerate(s)] for s in x.shapes]
        value = (
            [self.create_constant(self.random.choice([0, 1.5]))]
            if mode == "constant" and self.random.random() < 0.5
            else []
        )
        y = self.emit("Pad", [x, self.create_integers(pads), *value], shapes, mode=mode)
        return self.random.choice([self.add_conv, self.add_pool])(y) if self.random.random() < 0.5 else y

    def add_resize(self, x):
        require(3 <= x.rank <= 5)
        choose = self.random.choice
        mode = choose(["nearest", "linear"] + ["cubic"] * (x.rank == 4))
        require(mode == "nearest" or x.rank > 3)
        attributes = {
            "mode": mode,
            "coordinate_transformation_mode": choose(
                ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
            ),
        }
        if mode == "nearest":
            attributes["nearest_mode"] = choose(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
        if self.random.random() < 0.4:  # to the size of another value, as in a decoder
            other = choose([y for y in self.values if y.rank == x.rank])
            parts = [self.emit_shape(x, end=2), self.emit_shape(other, start=2)]
            sizes = self.emit("Concat", parts, reusable=False, axis=0)
            require(all(min(t[2:]) > 1 for t in other.shapes))
            return self.emit(
                "Resize", [x, None, None, sizes], [s[:2] + t[2:] for s, t in zip(x.shapes, other.shapes)], **attributes
            )
        scales = [1, 1] + [choose([2, 2, 2, 4, 1, 0.5, 0.7, 1.1, 1.5]) for _ in range(x.rank - 2)]
        shapes = [[int(np.float32(size) * np.float32(scale)) for size, scale in zip(s, scales)] for s in x.shapes]
        require(all(min(shape[2:]) > 1 for shape in shapes))
        return self.emit("Resize", [x, None, self.create_constant(scales)], shapes, **attributes)

    def add_transpose(self, x):
        require(x.rank > 1)
        common_permutations = [(0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2)] if x.rank == 4 else []
        return self.emit_transpose(
            x, self.random.choice([*common_permutations, self.random.sample(range(x.rank), x.rank)])
        )

    def add_reshape(self, x):
        kind, axis = (
            self.random.choice(
                [
                    "merge",
                    "merge",
                    "factor",
                    "flatten",
                    "unsqueeze",
                    "squeeze",
                    "like",
                    "shuffle",
                    "depth",
                    "expand",
                    "tile",
                ]
            ),
            self.choose_axis(x),
        )
        if kind == "merge":
            require(axis := self.random.randrange(x.rank))
            return self.emit(
                "Reshape",
                [x, self.create_integers([0] * axis + [-1])],
                [(*s[:axis], math.prod(s[axis:])) for s in x.shapes],
            )
        if kind == "flatten":
            return self.emit("Flatten", [x], [(math.prod(s[:axis]), math.prod(s[axis:])) for s in x.shapes], axis=axis)
        if kind == "unsqueeze":
            axis = self.random.randint(0, x.rank)
            require(x.rank < 5)
            return self.emit(
                "Unsqueeze", [x, self.create_integers([axis])], [(*s[:axis], 1, *s[axis:]) for s in x.shapes]
            )
        if kind == "squeeze":
            require(
                axes := [axis for axis in range(x.rank) if x.get_static_size(axis) == 1 and self.random.random() < 0.8]
            )
            return self.emit(
                "Squeeze",
                [x, self.create_integers(axes)],
                [[n for i, n in enumerate(s) if i not in axes] for s in x.shapes],
            )
        if kind == "like":
            other = self.random.choice(
                [y for y in self.values if y.rank and [*map(math.prod, y.shapes)] == [*map(math.prod, x.shapes)]]
            )
            return self.emit("Reshape", [x, self.emit_shape(other)], other.shapes)
        if kind == "expand":
            other = self.random.choice(self.values)
            require(
                other.rank == x.rank and all(a in (1, b) for s, t in zip(x.shapes, other.shapes) for a, b in zip(s, t))
            )
            return self.emit("Expand", [x, self.emit_shape(other)], other.shapes)
        if kind == "tile":
            return self.emit(
                "Tile",
                [x, self.create_integers([1 + (i == axis) for i in range(x.rank)])],
                x.replace_axis(axis, lambda size: 2 * size),
            )
        channels = x.require_static_size(1)
        if kind == "depth":
            require(x.rank == 4)
            if channels % 4 == 0 and self.random.random() < 0.7:
                return self.emit(
                    "DepthToSpace",
                    [x],
                    [(n, c // 4, 2 * h, 2 * w) for n, c, h, w in x.shapes],
                    blocksize=2,
                    mode=self.random.choice(["DCR", "CRD"]),
                )
            require(all(h % 2 == w % 2 == 0 for _, _, h, w in x.shapes))
            return self.emit("SpaceToDepth", [x], [(n, 4 * c, h // 2, w // 2) for n, c, h, w in x.shapes], blocksize=2)
        require(3 <= x.rank <= 4)
        groups = self.choose_groups(channels)
        shape = self.emit(
            "Concat",
            [self.create_integers([-1, groups, channels // groups]), self.emit_shape(x, start=2)],
            reusable=False,
            axis=0,
        )
        y = self.emit("Reshape", [x, shape], [(s[0], groups, channels // groups, *s[2:]) for s in x.shapes])
        if kind == "factor":
            return y
        return self.emit(
            "Reshape", [self.emit_transpose(y, (0, 2, 1, *range(3, y.rank))), self.emit_shape(x)], x.shapes
        )
