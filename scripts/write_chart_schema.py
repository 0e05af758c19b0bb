"""Writes the chart's values.schema.json, whose `models` and `owners` follow the product's config.

Run it after changing `ModelConfig`, `OwnerConfig` or the keys of values.yaml.
"""

import json
from pathlib import Path
from typing import Any

import msgspec

from batchmill.config.model import ModelConfig
from batchmill.config.owners import OwnerConfig

PATH = Path(__file__).parent.parent / "helm/batchmill/values.schema.json"

Schema = dict[str, Any]

TEXT = {"type": "string"}
FLAG = {"type": "boolean"}
OBJECT = {"type": "object"}  # Kubernetes' own form, which its API server checks


def whole(least: int) -> Schema:
    return {"type": "integer", "minimum": least}


def matching(pattern: str) -> Schema:
    return TEXT | {"pattern": f"^({pattern})$"}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def map_of(value: Schema) -> Schema:
    return OBJECT | {"additionalProperties": value}


def only(**properties: Schema) -> Schema:
    return OBJECT | {"additionalProperties": False, "properties": properties}


def values_schema() -> Schema:
    (model, owner), definitions = msgspec.json.schema_components(
        [ModelConfig, OwnerConfig], ref_template="#/definitions/{name}"
    )
    definitions["Replicas"]["properties"]["min"]["default"] = 0
    texts, objects = map_of(TEXT), list_of(OBJECT)
    quantity = matching(r"[0-9.]+[KMGTP]i?")
    pod: Schema = {
        "image": TEXT,
        "resources": only(requests=OBJECT, limits=OBJECT, claims=objects),
        "nodeSelector": texts,
        "tolerations": objects,
        "affinity": OBJECT,
        "priorityClassName": TEXT,
    }
    group = only(
        gpus=whole(0),
        gpuResource=TEXT,
        minPods=whole(0),
        maxPods=whole(1),
        priority={"type": "integer"},
        disk=quantity,
        runtimeClassName=TEXT,
        annotations=texts,
        **pod,
    )
    # A group's name goes into pods' names and a shell command. Ray calls the head `headgroup`.
    taken = {"enum": ["headgroup", "batchmill-control"]}
    group_name = matching("[a-z]([a-z0-9-]{0,30}[a-z0-9])?") | {"not": taken}
    values = only(
        image=only(
            repository=TEXT,
            tag={"type": ["string", "number"]},
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            pullSecrets=list_of(TEXT),
        ),
        models=map_of(model),
        owners=map_of(owner),
        retention=matching(r"|(0*[1-9][0-9]{0,5}(\.[0-9]+)?|0\.0*[1-9][0-9]*) ?[smhd]"),
        workerGroups=map_of(group) | {"propertyNames": group_name},
        head=only(scratch=OBJECT, annotations=texts, **pod),
        api=only(
            replicas=whole(1),
            existingSecret=TEXT,
            allowAnonymous=FLAG,
            maxUploadBytes=whole(0),
            service=only(
                type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]}, annotations=texts
            ),
        ),
        ingress=only(enabled=FLAG, host=TEXT, className=TEXT, tlsSecret=TEXT, annotations=texts),
        redis=only(
            bundled=FLAG,
            refuseEviction=FLAG,
            annotations=texts,
            existingSecret=TEXT,
            maxMemory=matching("[0-9]+[kKmMgG][bB]"),
            size=quantity,
            storageClass=TEXT,
            **pod,
        ),
        storage=only(url=TEXT, existingClaim=TEXT, existingSecret=TEXT),
        modelCache=only(size=TEXT, storageClass=TEXT, existingClaim=TEXT),
        hub=only(existingSecret=TEXT),
        ray=only(
            existingSecret=TEXT,
            faultTolerance=FLAG,
            idleSeconds=whole(0),
            drainSeconds=whole(0),
            graceSeconds=whole(0),
        ),
        env=objects,
        volumes=objects,
        volumeMounts=objects,
        podSecurityContext=OBJECT,
        serviceAccount=only(annotations=texts),
        networkPolicy=only(
            enabled=FLAG, api=objects, operator=objects, metrics=objects, redis=objects
        ),
        podMonitor=only(enabled=FLAG, interval=TEXT, labels=texts),
        **{"global": OBJECT},  # Helm adds it to a subchart's values
    )
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, **values, "definitions": definitions}


if __name__ == "__main__":
    PATH.write_text(json.dumps(values_schema(), indent=2) + "\n")
