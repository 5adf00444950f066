"""Describes the routes, as an OpenAPI document and as a page that needs nothing from elsewhere."""

import json
import re
from html import escape
from importlib.metadata import version
from typing import Any, get_args, get_type_hints

import msgspec

from encoderq.keys import LANES
from encoderq_gateway.call import ALLOTTED_MS, JOB, LANE
from encoderq_gateway.config import MOST_ALLOTTED_MS
from encoderq_gateway.operation import Operation

_HEADERS = {
    LANE: {"enum": list(LANES)},
    ALLOTTED_MS: {"type": "integer", "minimum": 1, "maximum": MOST_ALLOTTED_MS},
    JOB: {"type": "string"},
}
_REFERENCE = "#/components/schemas/"
_STYLE = "body{font:16px/1.5 system-ui;max-width:60em;margin:auto;padding:1em}pre{overflow:auto}"


def document(operations: list[Operation], has_keys: bool) -> dict[str, Any]:
    paths: dict[str, Any] = {}
    schemas: dict[str, Any] = {}

    def content(kind: Any, media_type: str = "application/json") -> dict[str, Any]:
        # A body that may be one of several types names them in its metadata.
        extras = [each.extra for each in get_args(kind) if isinstance(each, msgspec.Meta)]
        others = [other for extra in extras if extra for other in extra["of"]]
        (schema, *_), found = msgspec.json.schema_components(
            [kind, *others], ref_template=_REFERENCE + "{name}"
        )
        schemas.update(found)
        return {"content": {media_type: {"schema": schema}}}

    for each in operations:
        path = each.path.replace(":path}", "}")
        success = {"description": "Success", **(content(each.answer) if each.answer else {})}
        failure = {
            "description": "Failure",
            **content(get_type_hints(each.dialect.error)["return"]),
        }
        described = paths.setdefault(path, {})[each.method.lower()] = {
            "tags": [each.dialect.name],
            "summary": each.summary,
            "parameters": _parameters(each, path),
            "responses": {str(each.status): success, "default": failure},
            "security": [{"key": []}] if has_keys and each.needs_key else [],
        }
        if each.body is not None:
            media_type = "multipart/form-data" if each.is_form else "application/json"
            described["requestBody"] = {"required": True, **content(each.body, media_type)}
    fetch = paths["/requests/{id}"]["get"]
    fetch["parameters"].append({"name": "wait_ms", "in": "query", "schema": {"type": "integer"}})
    fetch["responses"]["202"] = paths["/tasks/embed/submit"]["post"]["responses"]["202"]
    key = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "encoderq", "version": version("encoderq")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": key}},
    }


def _parameters(operation: Operation, path: str) -> list[dict[str, Any]]:
    headers = _HEADERS if operation.method == "POST" else {}
    return [
        *(
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ),
        *({"name": name, "in": "header", "schema": schema} for name, schema in headers.items()),
    ]


def page(described: dict[str, Any]) -> str:
    """Each route with its body and answers, and then the types, which link to each other."""
    parts = [f"<!doctype html><meta charset=utf-8><title>encoderq</title><style>{_STYLE}</style>"]
    parts.append('<h1>encoderq</h1><p>For programs: <a href="openapi.json">openapi.json</a>.')
    tag = None
    for path, methods in described["paths"].items():
        for method, each in methods.items():
            if each["tags"] != tag:
                parts.append(f"<h2>{escape((tag := each['tags'])[0])}</h2>")
            rows = {f"{x['name']} ({x['in']})": x["schema"] for x in each["parameters"]}
            for name, body in {"body": each.get("requestBody", {}), **each["responses"]}.items():
                for media in body.get("content", {}).values():
                    rows[name] = media["schema"]
            title = f"<code>{method.upper()} {escape(path)}</code> {escape(each['summary'])}"
            parts.append(f"<details><summary>{title}</summary>{_table(rows)}</details>")
    parts.append("<h2>Types</h2>")
    for name, schema in sorted(described["components"]["schemas"].items()):
        required = schema.get("required", [])
        rows = {k + " (required)" * (k in required): x for k, x in schema["properties"].items()}
        about = escape(schema.get("description", ""))
        parts.append(f'<h3 id="{escape(name)}">{escape(name)}</h3><p>{about}</p>{_table(rows)}')
    return "\n".join(parts)


def _table(rows: dict[str, Any]) -> str:
    cells = (f"<tr><td>{escape(name)}<td><code>{_type(x)}</code>" for name, x in rows.items())
    return f"<table>{''.join(cells)}</table>"


def _type(schema: dict[str, Any]) -> str:
    if name := escape(schema.get("$ref", "").removeprefix(_REFERENCE)):
        return f'<a href="#{name}">{name}</a>'
    if "anyOf" in schema:
        return " | ".join(map(_type, schema["anyOf"]))
    if "enum" in schema:
        return escape(" | ".join(map(json.dumps, schema["enum"])))
    if "items" in schema:
        return f"[{_type(schema['items'])}, ...]"
    return escape(schema.get("contentEncoding") or schema.get("type", "any"))
