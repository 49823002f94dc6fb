"""The changes to a variant's range: other groups, swapped dimensions, several items for each.

Each work-item function in the kernel's body is rewritten to give what it gave in the original's
range. So a kernel may ask about its group and still get another, if its work-items never work
together. If the lab cannot reach every such call, only a kernel that never asks gets other groups.
"""

import re
from collections import Counter
from collections.abc import Mapping

from lab.compiler.preprocessor import macro_names
from lab.compiler.rewriting import Edit
from lab.compiler.variants.draft import (
    Changes,
    Draft,
    Impossible,
    ItemId,
    Items,
    KernelText,
    Wrapper,
)
from lab.records.variants import Reshaping

_OF_SIZES = ("get_global_size", "get_local_size", "get_num_groups")
_FUNCTIONS = ("get_global_id", "get_local_id", "get_group_id", *_OF_SIZES)
_CALL = re.compile(rf"\b({'|'.join(_FUNCTIONS)})\s*\(\s*([012])[uU]?\s*\)")
_LONGHAND_ID = re.compile(
    r"(?<== )(?:get_group_id\((\d)\) ?\* ?get_local_size\(\1\) ?\+ ?get_local_id\(\1\)"
    r"|get_local_id\((\d)\) ?\+ ?get_group_id\(\2\) ?\* ?get_local_size\(\2\))(?=[;,])"
)
_ASKS = re.compile(r"get_(?!image_)")
_PLAIN_HEAD = re.compile(r"((__)?kernel\s+void|void\s+(__)?kernel)\s+")


def change_range(draft: Draft, changes: Changes) -> None:
    kernel, (call, _, has_global, has_local) = draft.kernel, draft.steady
    is_moved = bool(changes.swap or changes.all_items)
    is_padded = _reshape(draft, changes) if is_moved or changes.group else False
    is_regrouped = any(draft.reshaping) and kernel.reading.asks_about_group
    is_even = not any(
        size % own for size, own in zip(call.global_size, call.local_size, strict=False)
    )
    knows_groups = has_local and bool(call.local_size) and is_even
    if is_moved or is_padded or is_regrouped:
        if any(call.offset) or not _can_reach_all(kernel) or (is_regrouped and not knows_groups):
            raise Impossible
        draft.require(allows_offset=False)
    if is_regrouped:
        _fix_local_size(draft)
    if is_padded:
        _fix_global_size(draft)
    if is_moved or is_padded or is_regrouped or changes.sizes:
        _rewrite_calls(draft, changes, is_padded, has_global and changes.sizes, knows_groups)
    if changes.required:
        _require_group(draft, knows_groups)


def _reshape(draft: Draft, changes: Changes) -> bool:
    """Returns whether the range had to be padded."""
    kernel, call, reading = draft.kernel, draft.steady.call, draft.kernel.reading
    uses_local_memory = "addrspace(3)" in reading.function.body
    if kernel.synchronises or uses_local_memory or reading.function.requires_group:
        raise Impossible
    order = list(range(len(call.global_size)))
    order[0], order[changes.swap] = changes.swap, 0
    local = changes.group or tuple(call.local_size[d] for d in order if call.local_size)
    counts = {each.dimension: each.each for each in changes.all_items.values()}
    items = tuple(counts.get(d, 1) for d in order)
    is_same = changes.group == call.local_size and not (changes.swap or counts)
    if is_same or len(counts) < len(changes.all_items):
        raise Impossible
    if changes.swap:
        draft.words["swap"] = f"dimensions 0 and {changes.swap} swapped"
    if changes.group:
        draft.words["group"] = f"work-groups of {'×'.join(map(str, local))}"
    for name, (dimension, count, are_neighbours) in changes.all_items.items():
        kind = "neighbouring" if are_neighbours else "distant"
        along = f" along dimension {dimension}" * (len(order) > 1)
        draft.words[name] = f"{count} {kind} items{along} for each work-item"
    draft.reshaping = Reshaping(tuple(order), items, local)
    if draft.reshaping.sizes_for(call):
        return False
    units = [n * group for n, group in zip(items, local or (1, 1, 1), strict=False)]
    padded = [-(-call.global_size[d] // unit) * unit for d, unit in zip(order, units, strict=True)]
    is_modest = all(own < 2 * call.global_size[d] for d, own in zip(order, padded, strict=True))
    if not (draft.steady.has_global_size and is_modest):
        raise Impossible
    sizes = tuple(own // n for own, n in zip(padded, items, strict=True))
    draft.reshaping = draft.reshaping._replace(global_size=sizes)
    return True


def _can_reach_all(kernel: KernelText) -> bool:
    """Clang drops a statement with an error from its tree, so the IR must confirm the tree."""
    function, written = kernel.reading.function, {each.start() for each in _calls(kernel)}
    in_tree = [each for each in kernel.references() if each.name in _FUNCTIONS]
    in_ir = [each for each in function.instructions if _ASKS.match(each.callee[0])]
    return (
        all(each.spelling in written for each in in_tree)
        and set(macro_names(kernel.code)).isdisjoint(_FUNCTIONS)
        and all(function.written_in(each) == kernel.name for each in in_ir)
        and Counter(each.callee[0] for each in in_ir) <= Counter(each.name for each in in_tree)
    )


def _calls(kernel: KernelText) -> list[re.Match[str]]:
    return list(_CALL.finditer(kernel.code, kernel.parts.body, kernel.parts.end))


def _rewrite_calls(
    draft: Draft, changes: Changes, is_padded: bool, folds_range: bool, knows_groups: bool
) -> None:
    call, new = draft.steady.call, draft.reshaping
    places = {d: (new.order or (0, 1, 2)).index(d) for d in range(len(call.global_size))}
    ids = {d: f"get_global_id({place})" for d, place in places.items()}
    sizes = {d: f"get_global_size({place})" for d, place in places.items()}
    for items in changes.all_items.values():
        dimension, count, _ = items
        ids[dimension] = _wrap(draft, items, places[dimension])
        sizes[dimension] = f"({sizes[dimension]} * {count})"
    if is_padded or folds_range:
        sizes = {d: f"(size_t){size}" for d, size in enumerate(call.global_size)}
    if is_padded:
        covered = {d: new.global_size[place] * new.items[place] for d, place in places.items()}
        beyond = [f"{ids[d]} >= {n}" for d, n in enumerate(call.global_size) if covered[d] > n]
        draft.first.append(f"if ({' || '.join(beyond)}) return;")
    answers: dict[tuple[str, int], str] = {}
    for d, place in places.items():
        answers |= {("get_global_id", d): ids[d], ("get_global_size", d): sizes[d]}
        if not knows_groups:
            continue
        group = call.local_size[d]
        is_regrouped = any(new) and (ids[d], new.local_size[place]) != (
            f"get_global_id({d})",
            group,
        )
        if is_regrouped or changes.sizes:
            answers["get_local_size", d] = f"(size_t){group}"
        if is_regrouped or is_padded or folds_range:
            answers["get_num_groups", d] = f"({sizes[d]} / {group})"
        if is_regrouped:
            answers["get_local_id", d] = f"({ids[d]} % {group})"
            answers["get_group_id", d] = f"({ids[d]} / {group})"
    folded = _put_answers(draft, answers) & {*(_OF_SIZES if folds_range else ["get_local_size"])}
    if changes.sizes:
        if not folded:
            raise Impossible
        if folded - {"get_local_size"}:
            _fix_global_size(draft)
        if folded - {"get_global_size"}:
            _fix_local_size(draft)
        draft.words["sizes"] = "the range's sizes as constants"


def _put_answers(draft: Draft, answers: Mapping[tuple[str, int], str]) -> set[str]:
    """`answers` go by a function and a dimension. Returns the functions that were replaced."""
    kernel, replaced, done = draft.kernel, set[str](), set[int]()
    for found in _LONGHAND_ID.finditer(kernel.code, kernel.parts.body, kernel.parts.end):
        if ("get_group_id", d := int(found[1] or found[2])) in answers:
            draft.edits.append(Edit(found.start(), len(found[0]), answers["get_global_id", d]))
            done.update(range(*found.span()))
    macros = macro_names(kernel.code)
    for found in (each for each in _calls(kernel) if each.start() not in done):
        answer = answers.get((name := found[1], int(found[2])))
        if answer and answer != f"{name}({found[2]})" and name not in macros:
            draft.edits.append(Edit(found.start(), len(found[0]), answer))
            replaced.add(name)
    return replaced


def _wrap(draft: Draft, items: Items, place: int) -> str:
    """Make the kernel a function of one item, and return the name of that item's id."""
    kernel, parts, (_, count, are_neighbours) = draft.kernel, draft.kernel.parts, items
    names = [each.name for each in parts.parameters]
    is_plain = _PLAIN_HEAD.fullmatch(kernel.code, parts.begin, parts.name)
    if not (is_plain and all(names)) or kernel.code[parts.closing + 1 : parts.body].strip():
        raise Impossible
    function, turn = map(kernel.unused_name, (f"{kernel.name}_item", "turn"))
    wrapper = draft.wrapper or Wrapper(function, turn, ())
    item = kernel.unused_name("item_row" if wrapper.ids else "item")
    own = f"get_global_id({place})"
    own += f" * {count} + {{}}" if are_neighbours else f" + {{}} * get_global_size({place})"
    draft.wrapper = wrapper._replace(ids=(*wrapper.ids, ItemId(item, own, count, wrapper.turns)))
    return item


def _require_group(draft: Draft, knows_groups: bool) -> None:
    local = draft.reshaping.local_size if any(draft.reshaping) else draft.steady.call.local_size
    is_known = local and (any(draft.reshaping) or knows_groups)
    if not is_known or draft.kernel.reading.function.requires_group:
        raise Impossible
    if not any(draft.reshaping):
        _fix_local_size(draft)
    sizes = (*local, 1, 1)[:3]
    if not draft.kernel.definition:
        raise Impossible
    draft.attributes.append(f"__attribute__((reqd_work_group_size{sizes}))")
    draft.words["required"] = "a required group size"


def _fix_global_size(draft: Draft) -> None:
    draft.require(global_size=draft.steady.call.global_size)


def _fix_local_size(draft: Draft) -> None:
    draft.require(local_size=draft.steady.call.local_size)
