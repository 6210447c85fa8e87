"""The PTX that Triton compiles our kernels to, as a C function for `machine.h`.

It knows only the instructions that they need, and raises for any other. Approximate ones are exact here.
"""

import re

TYPE = re.compile(r"pred|bf16|bf16x2|[bsuf](8|16|32|64)")
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
SPECIAL = {"%tid.x": "id", "%laneid": "lane", "global_smem": "0"}
for place, axis in enumerate("xyz"):
    SPECIAL |= {f"%ctaid.{axis}": f"block->{axis}", f"%nctaid.{axis}": f"launch->grid[{place}]"}

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
OF_FLOATS = {"abs": "fabs({})", "neg": "-{}", "min": "fmin({}, {})", "max": "fmax({}, {})", "div": "{} / {}"}
OF_FLOATS |= {"ex2": "exp2({})", "lg2": "log2({})", "rcp": "1 / {}", "sqrt": "sqrt({})"}
OF_INTEGERS = {"abs": "{0} < 0 ? -{0} : {0}", "neg": "-{}", "not": "~{}", "prmt": "permuted({}, {}, {})"}
OF_INTEGERS |= {"min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}"}
OF_INTEGERS |= {"div": "{1} ? {0} / {1} : -1", "rem": "{1} ? {0} % {1} : -1"}
ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUNDINGS = {"rmi": "floor", "rpi": "ceil", "rzi": "trunc", "rni": "rint"}
SOURCE_LANES = {"bfly": "lane ^ {0}", "idx": "{0} % LANES", "up": "lane < {0} ? lane : lane - {0}"}
MATRIX_PRODUCTS = (("m16n8k16", "bf16"), ("m8n8k4", "f64"), ("m16n8k16", "f64"))
WITHOUT_EFFECT = ("cp.async.commit_group", "cp.async.wait_group")  # A copy lands at once here.


def bits(kind):
    return int(re.search(r"\d+", kind)[0])


def in_c(kind):
    return {"pred": "u8", "bf16": "u16", "bf16x2": "u32"}.get(kind) or kind.replace("b", "u")


def listed(operand):
    return re.findall(r"[^{},\s]+", operand)


class Translation:
    """Each instruction has a method named after it, or is plain arithmetic."""

    def __init__(self, ptx):
        self._registers, self._places, self._line = {}, 0, 0
        lines = [line.partition("//")[0].strip() for line in ptx.splitlines()]
        first = lines.index("{")
        end = next(number for number, line in enumerate(lines) if line.startswith("$L__func_end"))
        body = []
        for self._line in range(first + 1, end):
            line = lines[self._line]
            if line.endswith(":"):
                body.append(f"{line};")
            elif not line.startswith(".loc"):
                statements = [part.lstrip("{} \t") for part in line.split(";")]
                body += [self._statement(each) for each in statements if each and not each.startswith(".")]
        self.code = "\n".join(
            [
                f'#define REGISTERS {len(self._registers)}\n#include "machine.h"',
                "static enum Wait run_thread(Block *block, Thread *warp, u32 id) {",
                "u32 lane = id % LANES; Word *r = warp[lane].r, *fetched = warp[lane].fetched;",
                "switch (warp[lane].resume) { case 0:",
                *body,
                "} return ENDED; }",
            ]
        )

    def _statement(self, text):
        negation, guard, self._name, rest = STATEMENT.fullmatch(text).groups()
        if self._name in WITHOUT_EFFECT:
            return ""
        opcode, *self._words = self._name.split(".")
        kinds = [word for word in self._words if TYPE.fullmatch(word)]
        if "f16" in kinds:
            raise self._unknown()
        code = getattr(self, f"_{opcode}", self._arithmetic)(*kinds, *OPERAND.findall(rest))
        return f"if ({negation}{self._read('pred', guard)}) {{ {code} }}" if guard else code

    def _unknown(self):
        return NotImplementedError(f"line {self._line + 1} of the PTX: {self._name}")

    def _number(self, register):
        return self._registers.setdefault(register, len(self._registers))

    def _read(self, kind, operand, registers="r"):
        if literal := re.fullmatch(r"0([fd])(\w+)", operand):
            return f"((Word){{.u64 = 0x{literal[2]}ULL}}).{in_c(kind)}"
        if re.fullmatch(r"-?\d\w*", operand):
            return f"(({in_c(kind)}){operand.removesuffix('U')}ULL)"
        if operand in SPECIAL:
            return f"(({in_c(kind)}){SPECIAL[operand]})"
        return f"{registers}[{self._number(operand)}].{in_c(kind)}"

    def _write(self, kind, register, value):
        """Integers are extended, as a register may be wider than an instruction's type."""
        field = in_c(kind) if kind.startswith("f") else "s64"
        value = f"({value}) & 1" if kind == "pred" else value
        return f"r[{self._number(register)}].{field} = ({in_c(kind)})({value});"

    def _wait(self, reason):
        self._places += 1
        return f"WAIT({reason}, {self._places});"

    def _pointer(self, address, size, space=None):
        base, _, offset = address.strip("[]").replace(" ", "").partition("+")
        space = space or next(word for word in self._words if word.startswith(("global", "shared")))
        if space == "global":
            return f"in_global({self._read('u64', base)} + ({offset or 0}), {size}, {self._line})"
        return f"in_shared(block, {self._read('u32', base)} + ({offset or 0}), {size}, {self._line})"

    def _arithmetic(self, kind=None, target=None, *operands):
        opcode = self._name.partition(".")[0]
        if not operands or kind in (None, "bf16", "bf16x2") or "sat" in self._words:
            raise self._unknown()
        values, is_float = [self._read(kind, each) for each in operands], kind.startswith("f")
        if "wide" in self._words or "hi" in self._words:
            wide = f"{kind[0]}{2 * bits(kind)}"
            value = f"({wide}){values[0]} * {values[1]}"
            if "hi" in self._words:
                return self._write(kind, target, f"(__int128){values[0]} * {values[1]} >> {bits(kind)}")
            value += f" + {self._read(wide, operands[2])}" if opcode == "mad" else ""
            return self._write(wide, target, value)
        if opcode in OPERATORS:
            return self._write(kind, target, f" {OPERATORS[opcode]} ".join(values))
        forms = OF_FLOATS if is_float else OF_INTEGERS
        forms = forms | {
            "mad": "{} * {} + {}",
            "fma": "fmaf({}, {}, {})" if kind == "f32" else "fma({}, {}, {})",
        }
        if opcode not in forms or "NaN" in self._words:
            raise self._unknown()
        code = self._write(kind, target, forms[opcode].format(*values))
        if "ftz" in self._words and kind == "f32":
            result = self._read(kind, target)
            code += f" if (fpclassify({result}) == FP_SUBNORMAL) {result} = 0;"
        return code

    def _shl(self, kind, target, value, places):
        value, places = self._read(kind, value), self._read("u32", places)
        return self._write(kind, target, f"{places} < {bits(kind)} ? (u64){value} << {places} : 0")

    def _shr(self, kind, target, value, places):
        value, places = self._read(kind, value), self._read("u32", places)
        return self._write(kind, target, f"{places} < {bits(kind)} ? {value} >> {places} : -({value} < 0)")

    def _bfe(self, kind, target, value, first, length):
        above, unused = 64 - int(first) - int(length), 64 - int(length)
        return self._write(
            kind, target, f"({kind[0]}64)((u64){self._read(kind, value)} << {above}) >> {unused}"
        )

    def _selp(self, kind, target, then, otherwise, condition):
        choice = f"{self._read('pred', condition)} ? {self._read(kind, then)} : {self._read(kind, otherwise)}"
        return self._write(kind, target, choice)

    def _setp(self, kind, target, first, second):
        order, first, second = self._words[0], self._read(kind, first), self._read(kind, second)
        has_nan = f"({first} != {first} || {second} != {second})"
        if order in ("nan", "num"):
            return self._write("pred", target, has_nan if order == "nan" else f"!{has_nan}")
        test = f"{first} {ORDERS[order[:2]]} {second}"
        if kind.startswith("f"):
            test = f"{has_nan} || {test}" if order.endswith("u") else f"!{has_nan} && {test}"
        return self._write("pred", target, test)

    def _mov(self, kind, target, source):
        if not (target.startswith("{") or source.startswith("{")):
            return self._write(kind, target, self._read(kind, source))
        parts = listed(target if target.startswith("{") else source)
        size = bits(kind) // len(parts)
        if source.startswith("{"):
            shifted = (f"(u64){self._read(f'b{size}', part)} << {size * n}" for n, part in enumerate(parts))
            return self._write(kind, target, " | ".join(shifted))
        whole = self._read(kind, source)
        return " ".join(
            self._write(f"b{size}", part, f"{whole} >> {size * n}") for n, part in enumerate(parts)
        )

    def _cvt(self, kind, source_kind, target, *sources):
        value = self._read(source_kind, sources[-1])
        value = f"from_bf16({value})" if source_kind == "bf16" else value
        if self._words[0] in ROUNDINGS:
            value = f"{ROUNDINGS[self._words[0]]}({value})"
        if "sat" in self._words:
            value = f"clamped({value}, 0, 1)"
        if kind.startswith("bf16"):
            value = f"to_bf16({value})"
            value += (
                f" | (u32)to_bf16({self._read(source_kind, sources[0])}) << 16" if len(sources) > 1 else ""
            )
        elif source_kind.startswith("f") and not kind.startswith("f"):
            limit = 2 ** (bits(kind) - kind.startswith("s"))
            value = f"clamped({value}, {-limit * kind.startswith('s')}.0, nextafter({limit}.0, 0))"
        return self._write(kind, target, value)

    def _ld(self, kind, targets, address):
        if "param" in self._words:
            number = re.fullmatch(r"\[\w+_param_(\d+)\]", address)[1]
            return self._write(kind, targets, f"launch->parameters[{number}].{in_c(kind)}")
        targets = listed(targets)
        pointer = self._pointer(address, len(targets) * bits(kind) // 8)
        loads = " ".join(self._write(kind, target, f"from[{n}]") for n, target in enumerate(targets))
        polls = "block->has_polled = 1;" if "acquire" in self._words else ""
        return f"{{ {in_c(kind)} *from = {pointer}; {loads} {polls} }}"

    def _st(self, kind, address, sources):
        sources = listed(sources)
        pointer = self._pointer(address, len(sources) * bits(kind) // 8)
        stores = " ".join(f"to[{n}] = {self._read(kind, source)};" for n, source in enumerate(sources))
        return f"{{ {in_c(kind)} *to = {pointer}; {stores} }}"

    def _atom(self, kind, target, address, amount):
        if "add" not in self._words or kind.startswith("f"):
            raise self._unknown()
        counter = f"*({kind} *){self._pointer(address, bits(kind) // 8)}"
        before = f"({counter} += {self._read(kind, amount)}) - {self._read(kind, amount)}"
        return self._write(kind, target, before)

    def _cp(self, target, source, size, given=None):
        given = self._read("u32", given or size)
        target, source = self._pointer(target, size, "shared"), self._pointer(source, size, "global")
        return f"memset({target}, 0, {size}); if ({given}) memcpy({target}, {source}, {given});"

    def _bra(self, label):
        return f"goto {label};"

    def _ret(self):
        return "return ENDED;"

    def _bar(self, _):
        return self._wait("FOR_WARP" if "warp" in self._words else "FOR_BLOCK")

    def _together(self, fetching, kind, targets):
        """All of a warp's lanes fetch from one another before any of them writes."""
        writes = (self._write(kind, target, f"fetched[{n}].{in_c(kind)}") for n, target in enumerate(targets))
        return " ".join([self._wait("FOR_WARP"), fetching, self._wait("FOR_WARP"), *writes])

    def _shfl(self, kind, target, value, distance, *_):
        source = SOURCE_LANES[self._words[1]].format(self._read("u32", distance))
        return self._together(
            f"fetched->u32 = {self._read(kind, value, f'warp[{source}].r')};", kind, [target]
        )

    def _redux(self, kind, target, value, _):
        total, other = f"fetched->{in_c(kind)}", self._read(kind, value, "warp[other].r")
        opcode = self._words[1]
        form = f"{{}} {OPERATORS[opcode]} {{}}" if opcode in OPERATORS else OF_INTEGERS[opcode]
        loop = f"for (int other = 1; other < LANES; other++) {total} = {form.format(total, other)};"
        return self._together(f"{total} = {self._read(kind, value, 'warp[0].r')}; {loop}", kind, [target])

    def _entries(self, address, matrix):
        """A lane's two entries of one of the matrices that an instruction moves."""
        base, _, offset = address.strip("[]").partition("+")
        where = f"block, warp + {8 * matrix}, {self._number(base)}, {offset or 0}, lane"
        return [
            f"*matrix_entry({where}, {half}, {int('trans' in self._words)}, {self._line})" for half in (0, 1)
        ]

    def _ldmatrix(self, _, targets, address):
        pairs = [self._entries(address, n) for n in range(len(listed(targets)))]
        fetching = " ".join(
            f"fetched[{n}].u32 = {low} | (u32){high} << 16;" for n, (low, high) in enumerate(pairs)
        )
        return self._together(fetching, "b32", listed(targets))

    def _stmatrix(self, _, address, sources):
        stores = []
        for number, source in enumerate(listed(sources)):
            low, high = self._entries(address, number)
            stores.append(f"{low} = {self._read('b32', source)}; {high} = {self._read('b32', source)} >> 16;")
        return self._together(" ".join(stores), "b32", [])

    def _mma(self, kind, factor_kind, _, __, *operands):
        """Four lanes hold a row of the left factor, or a column of the right one."""
        if (self._words[2], factor_kind) not in MATRIX_PRODUCTS:
            raise self._unknown()
        targets, left, right, totals = map(listed, operands)
        halves, sums = len(targets) // 2, []  # of the left factor's rows
        for number, total in enumerate(totals):
            of_row, of_column = "warp[lane / 4 * 4 + k].r", f"warp[(lane % 4 * 2 + {number % 2}) * 4 + k].r"
            word, product = ("b32", "bf16_product({}, {})") if factor_kind == "bf16" else ("f64", "{} * {}")
            terms = [
                product.format(self._read(word, a, of_row), self._read(word, b, of_column))
                for a, b in zip(left[number // 2 :: halves], right, strict=True)
            ]
            result = f"fetched[{number}].{kind}"
            sums.append(f"{result} = {self._read(kind, total)};")
            sums.append(f"for (int k = 0; k < 4; k++) {result} += {' + '.join(terms)};")
        return self._together(" ".join(sums), kind, targets)
