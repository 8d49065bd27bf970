"""The services of a Compose file."""

from dataclasses import replace
from typing import Any

from sim.core.errors import InputError
from sim.io.documents import Document, dig
from sim.scenario.launches import docker, shell, values
from sim.scenario.launches.records import Launch, Place
from sim.scenario.launches.scripts import in_container
from sim.scenario.launches.values import mapping, mappings, text, whole_number


def is_compose(document: Document) -> bool:
    return isinstance(document.get("services"), dict)


def in_compose(document: Document, place: Place) -> list[Launch]:
    host = place.container(docker.env_file(".env", place), {})
    services = mapping(document["services"])
    launches = []
    for name in services:
        service = _interpolated(_extended(name, services, place.source), host)
        inside = host.container(_environment(service, host), _volumes(service))
        for config in mappings(service.get("configs")):
            given = _interpolated(mapping(dig(document, "configs", text(config.get("source")))), host)
            target = text(config.get("target") or f"/{config.get('source')}")
            if "content" in given:
                inside.texts[target] = text(given["content"])
            elif "file" in given:
                inside.volumes[target] = text(given["file"])
        entrypoint = values.words(service.get("entrypoint"), place.source)
        command = values.words(service.get("command"), place.source)
        image = text(service.get("image")) or name  # one that is built here has only its service's name
        copies = dig(service, "deploy", "replicas")
        copies = whole_number(service.get("scale") if copies is None else copies)
        for launch in in_container(image, entrypoint, command, inside):
            launches.append(replace(launch, name=name, copies=copies, gpus=_gpus(service)))
    return launches


def _extended(name: str, services: Document, source: str) -> Document:
    """A service with the keys that it takes from others."""
    service = mapping(services[name])
    for _ in services:
        base = service.pop("extends", None)
        if base is None:
            return service
        base_name = text(dig(base, "service") or base)
        if dig(base, "file") or base_name not in services:
            break
        service = _merged(mapping(services[base_name]), service)
    raise InputError(
        f"{source}: the service {name} extends one that is not in this file. "
        "Give the output of `docker compose config` instead."
    )


def _merged(base: Document, service: Document) -> Document:
    """Variables and mounts add up, and a later entry wins. Any other key replaces the base's."""
    return {
        **base,
        **service,
        **{key: _as_list(base.get(key)) + _as_list(service.get(key)) for key in ("env_file", "volumes", "configs")},
        "environment": _assignments(base) + _assignments(service),
        "deploy": mapping(base.get("deploy")) | mapping(service.get("deploy")),
    }


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _assignments(service: Document) -> list[str]:
    """Its `environment` as NAME=VALUE, or as a bare NAME that takes the host's value."""
    given = service.get("environment")
    if isinstance(given, list):
        return [text(item) for item in given]
    return [name if value is None else f"{name}={text(value)}" for name, value in mapping(given).items()]


def _interpolated(value: Any, host: Place) -> Any:
    """Compose fills in variables from .env before any container starts. $$ is left for the container."""
    if isinstance(value, dict):
        return {key: _interpolated(inner, host) for key, inner in value.items()}
    if isinstance(value, list):
        return [_interpolated(inner, host) for inner in value]
    if isinstance(value, str):
        return "$".join(shell.substitute_variables(part, host) for part in value.split("$$"))
    return value


def _environment(service: Document, host: Place) -> dict[str, str]:
    variables: dict[str, str] = {}
    for file in _as_list(service.get("env_file")):
        variables |= docker.env_file(text(dig(file, "path") or file), host)
    for assignment in _assignments(service):
        name, equals, value = assignment.partition("=")
        if equals:
            variables[name] = value
        elif name in host.variables:
            variables[name] = host.variables[name]
    return variables


def _volumes(service: Document) -> dict[str, str]:
    volumes: dict[str, str] = {}
    for item in _as_list(service.get("volumes")):
        volumes |= docker.volume(f"{item.get('source')}:{item.get('target')}" if isinstance(item, dict) else text(item))
    return volumes


def _gpus(service: Document) -> int | None:
    devices = mappings(dig(service, "deploy", "resources", "reservations", "devices") or service.get("gpus"))
    if len(devices) != 1:
        return None
    ids = devices[0].get("device_ids")
    if isinstance(ids, list):
        return sum(len(text(item).split(",")) for item in ids)
    return whole_number(devices[0].get("count"))
