"""Random index arithmetic under random guards and loops. `AT(array, index)` is one access."""

from itertools import count

TYPES = ["int"] * 6 + ["uint", "uint", "long", "size_t", "size_t", "short", "uchar", "char"]


class Writer:
    def __init__(self, random, dimensions):
        self.random, self.dimensions, self.names = random, dimensions, count()

    def pick(self, *options):
        option = self.random.choice(options)
        return option() if callable(option) else option

    def constant(self):
        return self.pick("1", "1", "2", "3", "4", "7", "8", "16", "24", "n", "m", "w")

    def leaf(self, variables):
        d = self.random.randrange(self.dimensions)
        query = self.pick("global_id", "group_id", "local_id", "local_size", "global_size")
        return self.pick("i", "i", "j", *variables * 3, self.constant, f"(int)get_{query}({d})")

    def number(self, variables, depth=2):
        if depth == 0 or self.random.random() < 0.15:
            return self.leaf(variables)
        a, b = (self.number(variables, depth - 1) for _ in range(2))
        c, own = self.constant(), self.pick(*TYPES)
        return self.pick(
            *[f"({a} + {b})", f"({a} * {c} + {b})", f"({a} + {c})", f"({a} - {c})"] * 3,
            f"({a} - {b})", f"(N - 1 - {a})", f"({a} * {b})", f"({a} / {c})", f"({a} % {c})",
            f"({a} >> 2)", f"({a} << 1)", f"({a} & 7)", f"({a} & ~3)", f"({a} | 1)", f"({a} ^ 5)",
            f"min(({own}){a}, ({own}){b})", f"max(({own}){a}, ({own}){b})", f"abs((int){a})",
            f"clamp((int){a}, 0, (int){c})", f"mad24((int){a} & 255, {c}, (int){b})",
            f"({own})({a})", f"twice({a})", f"({a} + 0x7ffffff0u + 0x8000000eu)", f"(-{a})",
            f"(({a} + n - 1) % n)", f"data[{a} & 15]", f"(int)(0.5f * ({a} & 63))",
            lambda: f"({self.test(variables, depth - 1)} ? {a} : {b})",
        )  # fmt: skip

    def test(self, variables, depth=1):
        a, b = self.number(variables, depth), self.pick(self.constant, self.leaf(variables))
        plain = f"{a} {self.pick('<', '<', '<=', '>', '>=', '==', '!=')} {b}"
        if self.random.random() < 0.7:
            return self.pick(plain, plain, plain, f"!({plain})", f"({a} & 1)")
        return f"({plain} {self.pick('&&', '&&', '||')} {self.test(variables, 0)})"

    def statement(self, array, variables=(), depth=3):
        if depth == 0 or self.random.random() < 0.2:
            own = self.pick("i", "i * w + j", "j * w + i", "i * 4", *variables)
            rest = self.pick(self.number(variables, 1), *variables, "0")
            index, v = self.pick(self.number(variables), f"{own} + {rest}"), f"v{next(self.names)}"
            guarded = f"{{ long {v} = {index}; if ({v} >= 0 && {v} < N) AT({array}, {v}); }}"
            return self.pick(f"AT({array}, {index});", guarded)
        v, own, c = f"v{next(self.names)}", self.pick(*TYPES), self.constant()
        value, test = self.number(variables), self.test(variables)
        small = self.pick("0", "i", self.leaf(variables))

        def inner():
            return self.statement(array, (*variables, v), depth - 1)

        def same():
            return self.statement(array, variables, depth - 1)

        return self.pick(
            lambda: f"if ({test}) {{ {same()} }}",
            lambda: f"if ({test}) {{ {same()} }} else {{ {same()} }}",
            lambda: f"{same()} {same()}",
            lambda: f"{own} {v} = {value}; {inner()}",
            lambda: f"{own} {v} = {value}; if ({test}) {v} = {small}; {inner()}",
            lambda: f"for (int {v} = 0; {v} < {c}; {v}++) {{ {inner()} }}",
            lambda: f"for (int {v} = {c}; {v} >= 0; {v} -= 2) {{ {inner()} }}",
            lambda: f"for (int {v} = i; {v} < 3 * n; {v} += get_global_size(0)) {{ {inner()} }}",
            lambda: f"for (int {v} = i * 4; {v} != i * 4 + 4; {v}++) {{ {inner()} }}",
            lambda: f"for (uchar {v} = 250; {v} != 3; {v}++) {{ {inner()} }}",
            lambda: f"for (uint {v} = {c}; {v} > 0; {v} >>= 1) {{ {inner()} }}",
            lambda: f"for (int {v} = 1; {v} < 20; {v} *= 2) {{ {inner()} }}",
            lambda: f"for (int {v} = j; {v} <= min(i, 9); {v}++) {{ {inner()} }}",
            lambda: (
                f"for (int {v} = 0; {v} < 5; {v}++) {{ if ({self.test((*variables, v))}) "
                f"{self.pick('break', 'continue')}; {inner()} }}"
            ),
            lambda: (
                f"int {v} = {small}; for (int k = 0; k < 4; k++, {v} += {c}) {{ {inner()} }} "
                f"{inner()}"
            ),
            lambda: f"int {v} = 0; do {{ {inner()} }} while (++{v} < {c});",
            lambda: f"int {v} = 3; while ({v}-- && {test}) {{ {inner()} }}",
            *[lambda: self.private_array(array, variables, depth)] * 3,
            lambda: f"switch ({value} & 3) {{ case 1: {{ {same()} }} case 2: {{ {same()} }} }}",
        )

    def private_array(self, array, variables, depth):
        """Each element is set, some are set again, and then one of them is used."""
        p, k, v = (f"v{next(self.names)}" for _ in range(3))
        own = self.pick("int", "int", "int", "uint", "long", "short", "uchar")

        def element(*more):
            return f"{p}[{self.pick('1', f'({self.leaf((*variables, *more))}) & 3', *more * 2)}]"

        def each(body):
            return f"for (int {k} = 0; {k} < 4; {k}++) {{ {body} }}"

        def value(*more):
            return self.pick(self.number((*variables, *more), 1), *(f"i * 4 + {x}" for x in more))

        def use(*more):
            inner = self.statement(array, (*variables, *more, v, v), min(depth - 1, 1))
            return f"int {v} = {element(*more)}; {inner}"

        start = self.pick(
            " = {0};", " = {3, 1, 0, 2};", " = {-1, 1};", f" = {{i, {value()}, j, 5}};",
            *[f"; {each(f'{p}[{k}] = {value(k)};')}"] * 3,
        )  # fmt: skip
        change = self.pick(
            "", "", f"{element()} = {value()};", f"if ({self.test(variables)}) {element()} += 2;",
            each(f"{element(k)} = {element(k)} + 1;"), f"((uchar *){p})[i & 3] = 1;",
        )  # fmt: skip
        later = f"if ({k} == 1) {element()} = {value(k)};"
        end = self.pick(use(), each(use(k)), each(f"{use(k)} {later}"), each(f"{later} {use(k)}"))
        return f"{{ {own} {p}[4]{start} {change} {end} }}"

    def kernel(self, arrays):
        names = [f"x{number}" for number in range(arrays)]
        return "\n".join([
            "int twice(int a) { return a + a; }",
            f"kernel void k({''.join(f'global int *{x}, ' for x in names)}",
            "              global const int *data, int n, int m, int w) {",
            "int i = get_global_id(0), j = get_global_id(1);",
            self.pick("", "", "if (i >= n) return;", "if (i < 1 || j >= m) return;"),
            *(f"{{ {self.statement(x)} }}" for x in names),
            "}",
        ])  # fmt: skip
