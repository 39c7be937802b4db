"""Prints CRDs for the operators' kinds that the chart uses. It runs in .tools/operators."""

import json

from cloudcoil.models.keda.v1alpha1 import ScaledObject
from cloudcoil.models.prometheus_operator.v1 import PrometheusRule, ServiceMonitor

_RULES = "type", "required", "enum", "pattern", "minimum", "maximum", "minLength"


def structural(schema, definitions):
    """As Kubernetes wants it: with no references, and one type for each field."""
    if "$ref" in schema:
        return structural(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if choices := [each for each in schema.get("anyOf", ()) if each.get("type") != "null"]:
        several = {"x-kubernetes-int-or-string": True}
        return several if choices[1:] else structural(choices[0], definitions)
    kept = {rule: schema[rule] for rule in _RULES if rule in schema}
    for part in "items", "additionalProperties":
        if isinstance(schema.get(part), dict):
            kept[part] = structural(schema[part], definitions)
    if names := schema.get("properties"):
        kept["properties"] = {name: structural(each, definitions) for name, each in names.items()}
    return kept


def crd(model):
    schema, kind = model.model_json_schema(by_alias=True), model.__name__
    group, version = schema["properties"]["apiVersion"]["default"].split("/")
    spec = structural(schema["properties"]["spec"], schema["$defs"])
    whole = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": whole}],
        },
    }


if __name__ == "__main__":
    crds = [crd(model) for model in (ScaledObject, PrometheusRule, ServiceMonitor)]
    print(json.dumps({"apiVersion": "v1", "kind": "List", "items": crds}))
