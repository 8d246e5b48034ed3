#!/usr/bin/env python3
"""Print a PTX file as C++ for the machine in machine.h, with one statement for each instruction.

An instruction, operand or declaration that it does not know is an error.
"""

import re
import sys
from pathlib import Path

WIDTHS = {"pred": 1, "f16": 16} | {kind + str(it): it for kind in "busf" for it in (8, 16, 32, 64)}
OPERATORS = {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^", "mul.lo": "*"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# These become no machine instruction of their own, or are an operand of another.
UNCOUNTED = re.compile(r"mov\.|cvta\.|cvt\.[us]\d+\.[us]\d+|(ld|st)\.param|bra\.uni")
FUNCTION = re.compile(
    r"^(?:\.visible \.entry|\.func +\([^)]*\)) (\w+)\((.*?)\)(.*?)^\{(.*?)^\}", re.M | re.S
)
SHARED = re.compile(r"\.shared \.align \d+ \.b8 (\w+)\[(\d+)\]")


def unsigned(kind):
    return "bool" if kind == "pred" else f"u{WIDTHS[kind]}"


def integer(kind):
    return f"i{WIDTHS[kind]}" if kind[0] == "s" else unsigned(kind)


def bits(operand):
    """Every register holds bits, whatever its type."""
    if operand in ("%tid.x", "%ctaid.x"):
        return {"%tid.x": "thread", "%ctaid.x": "block"}[operand]
    if re.fullmatch(r"0[fd][0-9A-F]+", operand):
        return f"0x{operand[2:]}ull"
    if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", operand):
        return f"({operand.rstrip('U')}ull)"
    return operand[1:] if operand[0] == "%" else f"(u64){operand}"


def value(operand, kind):
    text = f"({integer(kind)}){bits(operand)}"
    return f"number_of({text})" if kind[0] == "f" else text


def access(name, options, kind, operands):
    known = {"param", "local", "shared", "global", "volatile", "v2", "v4"}
    if not known.issuperset(options):
        raise KeyError(options)
    space = next((it for it in options if it not in ("volatile", "v2", "v4")), "generic")
    registers, place = operands if name == "ld" else operands[::-1]
    base, _, offset = place.strip("[]").partition("+")
    registers, element = registers.strip("{}").split(", "), integer(kind)
    size = len(registers) * WIDTHS[kind] // 8
    moves = (
        f"{bits(it)} = at[{index}];" if name == "ld" else f"at[{index}] = {bits(it)};"
        for index, it in enumerate(registers)
    )
    address = f"in_{space}({bits(base)} + ({offset or 0}), {size}, __LINE__, {int(name == 'st')})"
    return f"auto at = ({element}*){address}; {' '.join(moves)}"


def conversion(options, source, operand):
    number = value(operand, source)
    match options:
        case ["rzi", to] if source[0] == "f":
            return f"truncated<{integer(to)}>({number})"
        case ["rn" | "rz" as mode, "f16" | "f32" | "f64" as to]:
            return f"{mode}_{to}({number})"
        case ["f32" | "f64" as to] if source[0] == "f" and WIDTHS[source] < WIDTHS[to]:
            return f"rn_{to}({number})"
        case [to] if "f" not in to + source:
            return f"({integer(to)}){number}"
    raise KeyError(options)


def result(name, kind, operands):
    a, b, *_ = [value(it, kind) for it in operands] + [None]
    raw, width = [bits(it) for it in operands], WIDTHS[kind]
    if kind[0] == "f" and name not in ("mov", "selp"):
        floats = {"mul": f"bits_of({a} * {b})", "abs": f"bits_of(std::fabs({a}))"}
        floats |= {
            f"setp.{it}": f"{a} {sign} {b}" for it, sign in COMPARISONS.items() if it != "ne"
        }
        return (floats | {"setp.neu": f"{a} != {b}", "setp.num": f"!std::isunordered({a}, {b})"})[
            name
        ]
    if name in OPERATORS:
        return f"(u64){a} {OPERATORS[name]} (u64){b}"
    if name.startswith("setp."):
        return f"{a} {COMPARISONS[name[5:]]} {b}"
    match name, raw:
        case "mov" | "cvta.to.global", [only]:
            return only
        case "cvta.local" | "cvta.shared", [address]:
            return f"{address} | {name[5:].upper()}"
        case "cvta.to.local", [address]:
            return f"{address} ^ LOCAL"
        case "selp", [chosen, other, condition]:
            return f"{condition} ? {chosen} : {other}"
        case "not", _:
            return f"{'!' if kind == 'pred' else '~'}{a}"
        case "neg", _:
            return f"0 - (u64){a}"
        case "min" | "max", _:
            return f"std::{name}({a}, {b})"
        case "div" | "rem", _:
            return f"{a} {'/' if name == 'div' else '%'} nonzero({b})"
        case "mul.wide", _:
            return f"(u64){a} * (u64){b}"
        case "mul.hi", _:
            return f"(unsigned __int128){a} * {b} >> {width}"
        case "mad.lo", [_, _, more]:
            return f"(u64){a} * (u64){b} + {more}"
        case "shl" | "shr", [_, count]:
            shift = "<<" if name == "shl" else ">>"
            return f"(__int128){a} {shift} std::min<u32>({count}, {width})"
        case "popc", _:
            return f"__builtin_popcountll({a})"
        case "prmt" | "bfi", _ if width == 32:
            return f"{name}({', '.join(raw)})"
    raise KeyError(name)


def instruction(code, operands):
    *names, kind = code.split(".")
    match names, kind:
        case ([], "bra") | (["bra"], "uni"):
            return f"goto {operands[0][1:]};"
        case [], "ret":
            return "return;"
        case ["bar"], "sync" if operands == ["0"]:
            return "barrier();"
        case ["call"], "uni":
            returned, callee, *arguments = re.findall(r"\w+", " ".join(operands))
            return f"{callee}({', '.join([returned, *arguments])});"
        case ["ld" | "st" as name, *options], _:
            return access(name, options, kind, operands)
        case ["atom", *space, "add" | "min" | "max" as name], "u64" if space in ([], ["global"]):
            change = result(name, kind, ["%old", operands[2]])
            load = access("ld", space, kind, operands[:2])
            return f"{load} u64 old = *at; *at = {change};"
        case ["cvt", *options], _:
            return f"{bits(operands[0])} = {conversion(options, kind, operands[1])};"
        case ["mov"], "b32" if operands[0][0] == "{":
            low, high = map(bits, operands[0].strip("{}").split(", "))
            return f"{low} = {bits(operands[1])}; {high} = {bits(operands[1])} >> 16;"
        case ["mov"], "b32" if operands[1][0] == "{":
            low, high = map(bits, operands[1].strip("{}").split(", "))
            return f"{bits(operands[0])} = {low} | (u32){high} << 16;"
    return f"{bits(operands[0])} = {result('.'.join(names), kind, operands[1:])};"


def statement(text):
    if text in "{}":
        return text
    if text.startswith("$"):
        return f"{text[1:]};"
    if found := re.fullmatch(r"\.reg \.(\w+) %?(\w+)(?:<(\d+)>)?", text):
        numbers = range(int(found[3])) if found[3] else [""]
        return f"{unsigned(found[1])} {', '.join(f'{found[2]}{it}' for it in numbers)};"
    if found := re.fullmatch(r"\.(?:param|local) .*?(\w+)(?:\[(\d+)\])?", text):
        return f"alignas(16) char {found[1]}[{found[2] or 8}];"
    if text.startswith(".pragma") or SHARED.fullmatch(text):
        return ""
    negation, guard, code, rest = re.fullmatch(r"(?:@(!?)%(\w+) )?(\S+) ?(.*)", text).groups()
    body = instruction(code, re.findall(r"\{[^}]*\}|[^, ]+", rest))
    count = "" if UNCOUNTED.match(code) else "executed++; "
    return count + (f"if ({negation}{guard}) " if guard else "") + f"{{ {body} }}"


def translate(ptx):
    yield '#include "machine.h"'
    for found in FUNCTION.finditer(ptx):
        name, parameters, directives, body = found.groups()
        is_kernel = found[0].startswith(".visible")
        names = ["func_retval0"] * (not is_kernel) + re.findall(r"\w+_param_\d+", parameters)
        yield f"static void {name}({', '.join(f'const char* {it}' for it in names)}) {{"
        shared = 0
        for variable, size in SHARED.findall(ptx):
            if re.search(rf"\b{variable}\b", body):
                yield f"const u64 {variable} = {shared};"
                shared += int(size)
        for text in re.findall(r"\$\w+:|[{}](?= *\n)|\S[^;]*;", body):
            try:
                yield statement(" ".join(text.rstrip(";").split()))
            except KeyError:
                sys.exit(f"{name} has an unknown instruction: {text}")
        yield "}"
        if is_kernel:
            size = re.search(r"\[(\d+)\]", parameters)[1]
            threads = re.search(r"\.maxntid (\d+)", directives)[1]
            yield f'static Kernel {name}_entry("{name}", {name}, {size}, {threads}, {shared});'


if __name__ == "__main__":
    print("\n".join(translate(re.sub(r"//.*", "", Path(sys.argv[1]).read_text()))))
