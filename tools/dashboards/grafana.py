"""Rendering of dashboards as Grafana's JSON model."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_DATA_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_GRID_COLUMN_COUNT = 24


@dataclass(frozen=True)
class Panel:
    title: str
    description: str
    unit: str
    queries: Mapping[str, str]  # PromQL, keyed by legend format
    value_mappings: Mapping[int, tuple[str, str]] = field(default_factory=dict)  # value -> (display text, color)


@dataclass(frozen=True)
class Dashboard:
    title: str
    stats: Sequence[Panel]
    graphs: Sequence[Panel]


def render_dashboard(name: str, dashboard: Dashboard) -> str:
    namespace_query = "label_values(radioscape_serving, namespace)"
    variables = [
        {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
        {"name": "namespace", "label": "Namespace", "type": "query", "query": namespace_query}
        | {"datasource": _DATA_SOURCE, "refresh": 2, "sort": 1},
    ]
    model = {
        "uid": f"radioscape-{name}",
        "title": f"Radioscape: {dashboard.title}",
        "tags": ["radioscape"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "links": [{"type": "dashboards", "tags": ["radioscape"], "includeVars": True, "keepTime": True}],
        "templating": {"list": variables},
        "panels": [{"id": panel_id, **panel} for panel_id, panel in enumerate(_lay_out_panels(dashboard), 1)],
    }
    return json.dumps(model, indent=1) + "\n"


def _lay_out_panels(dashboard: Dashboard) -> Iterator[dict[str, Any]]:
    """Yield the panel models with grid positions: one row of stat panels, then two graphs per row."""
    width = _GRID_COLUMN_COUNT // len(dashboard.stats)
    for index, panel in enumerate(dashboard.stats):
        options = {"reduceOptions": {"calcs": ["lastNotNull"]}, "graphMode": "none"}
        yield _build_panel_model(panel, "stat") | {
            "gridPos": {"x": index * width, "y": 0, "w": width, "h": 4},
            "options": options,
        }
    for index, panel in enumerate(dashboard.graphs):
        grid_position = {
            "x": index % 2 * _GRID_COLUMN_COUNT // 2,
            "y": 4 + index // 2 * 8,
            "w": _GRID_COLUMN_COUNT // 2,
            "h": 8,
        }
        yield _build_panel_model(panel, "timeseries") | {
            "gridPos": grid_position,
            "options": {"tooltip": {"mode": "multi"}},
        }


def _build_panel_model(panel: Panel, panel_type: str) -> dict[str, Any]:
    is_stat = panel_type == "stat"
    defaults: dict[str, Any] = {"unit": panel.unit}
    defaults |= {"color": {"mode": "fixed", "fixedColor": "text"}} if is_stat else {"custom": {"axisSoftMin": 0}}
    if panel.value_mappings:
        mappings = {value: {"text": text, "color": color} for value, (text, color) in panel.value_mappings.items()}
        defaults["mappings"] = [{"type": "value", "options": mappings}]
    return {
        "type": panel_type,
        "title": panel.title,
        "description": panel.description,
        "datasource": _DATA_SOURCE,
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "targets": [
            {"refId": chr(ord("A") + index), "expr": _add_namespace_selector(query), "legendFormat": legend}
            | {"instant": is_stat, "range": not is_stat}
            for index, (legend, query) in enumerate(panel.queries.items())
        ],
    }


def _add_namespace_selector(query: str) -> str:
    """Restrict each metric in `query` to `$namespace`. An empty value matches the series without that label."""
    return re.sub(
        r"(radioscape_\w+)(\{)?",
        lambda match: match[1] + '{namespace="$namespace"' + (", " if match[2] else "}"),
        query,
    )
