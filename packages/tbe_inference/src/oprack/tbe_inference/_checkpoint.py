"""The tables in a `state_dict`: `table_<number>` is one table's padded rows, as uint8."""

from typing import Any

import torch
from torch import Tensor

from ._layout import Layout
from ._storage import TableStorage


def remapping_problem(layout: Layout, remappings: Tensor) -> str | None:
    parts = remappings.split([table.remapped_ids for table in layout.tables])
    for number, (table, rows) in enumerate(zip(layout.tables, parts, strict=True)):
        if not rows.is_meta and len(bad := rows[(rows < -1) | (rows >= table.rows)]):
            return f"names row {int(bad[0])} of table {number}, which has {table.rows} rows"
    return None


class SavedTables(TableStorage):
    def __init__(
        self, layout: Layout, remappings: Tensor, device: torch.device, saves_tables: bool
    ) -> None:
        super().__init__(layout, remappings, device)
        self._saves_tables = saves_tables

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._saves_tables and self.weight_initialized:
            for number, rows in enumerate(self._rows()):
                destination[f"{prefix}table_{number}"] = rows

    def _problem(self, saved: dict[str, Any]) -> str | None:
        """Why these entries are not of our tables, starting with the entry's name."""
        for name, ours in self._layout.descriptions(torch.device("cpu")).items():
            theirs = saved.get(name, ours)
            if not theirs.is_meta and theirs.tolist() != ours.tolist():
                return f"{name} is {theirs.tolist()}, but these tables have {ours.tolist()}"
        for name in ("index_remappings_array", "bounds_check_warning"):
            shape = self.get_buffer(name).shape
            if name in saved and saved[name].shape != shape:
                return f"{name} has shape {list(saved[name].shape)}, not {list(shape)}"
        if (name := "index_remappings_array") in saved and (
            problem := remapping_problem(self._layout, saved[name])
        ):
            return f"{name} {problem}"
        for number, extent in enumerate(self._layout.place()[0]):
            if (rows := saved.get(f"table_{number}")) is None:
                continue
            size = extent.header_bytes + extent.value_bytes
            shapes = [(extent.rows, size + -size % 2**power) for power in range(31)]
            if rows.dtype != torch.uint8 or rows.shape not in shapes:
                return (
                    f"table_{number} is {rows.dtype} of shape {list(rows.shape)}, but must be "
                    f"{extent.rows} rows of {size} bytes, with or without their padding"
                )
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        saved = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if problem := self._problem(saved):
            errors.append(prefix + problem)
            return
        names = [f"table_{number}" for number in range(len(self._extents))]
        tables = {number: saved[name] for number, name in enumerate(names) if name in saved}
        if self._saves_tables:
            missing += [prefix + name for name in names if name not in saved]
        if metadata.get("assign_to_params_buffers") and tables:
            self._move(next(iter(tables.values())).device, self._layout)
        # `assign=True` would put the checkpoint's tensors, of any device, in the buffers' place.
        others = {prefix + name: value for name, value in saved.items() if name not in names}
        super()._load_from_state_dict(others, prefix, {}, *rest[1:])
        if tables:
            self.initialize_weights()
            views = self._rows()
            for number, rows in tables.items():
                size = sum(self._extents[number][4:])
                views[number][:, :size].copy_(rows[:, :size])
