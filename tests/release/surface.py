"""Prints a build's public surface as JSON: a description of each name, flag, setting and RPC."""

import enum
import inspect
import json

import click
from google.protobuf.descriptor_pb2 import FileDescriptorProto

import ctxmem
from ctxmem.cli import main
from ctxmem.connectors.settings import Settings
from ctxmem.node.config import Config
from ctxmem.v1 import control_pb2


def signature(name, function):
    position = 0
    for one in inspect.signature(function).parameters.values():
        place = "by name" if one.kind == one.KEYWORD_ONLY else (position := position + 1)
        required = one.default is one.empty and one.kind not in (
            one.VAR_POSITIONAL,
            one.VAR_KEYWORD,
        )
        yield f"{name}({one.name})", [place, "required" if required else repr(one.default)]


def python_api():
    made_by_users = (ctxmem.Pages, ctxmem.Tls)
    for name in ctxmem.__all__:
        value = getattr(ctxmem, name)
        yield name, inspect.isclass(value) and issubclass(value, ctxmem.Error)
        if inspect.isfunction(value) or value in made_by_users:
            yield from signature(name, value)
        if isinstance(value, enum.EnumMeta):
            yield from ((f"{name}.{member.name}", member.value) for member in value)
        elif inspect.isclass(value):
            for member in {*vars(value), *inspect.get_annotations(value)}:
                if not member.startswith("_"):
                    yield f"{name}.{member}", None
                    if inspect.isfunction(method := getattr(value, member, None)):
                        yield from signature(f"{name}.{member}", method)


def commands(command=main, path="ctxmem"):
    yield path, None
    for one in command.params:
        for flag in (*one.opts, *one.secondary_opts):
            need = "required" if one.required else repr(one.default)
            yield f"{path} {flag}", [one.nargs, getattr(one, "is_flag", False), need]
            yield from ((f"{path} {flag} {c}", None) for c in getattr(one.type, "choices", ()))
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from commands(command.get_command(None, name), f"{path} {name}")


def settings():
    """By the path that a user writes, so that the classes may be renamed."""

    def walk(schema, path, definitions):
        if "$ref" in schema:
            schema = definitions[schema["$ref"].rpartition("/")[2]]
        for option in (*schema.get("anyOf", ()), schema.get("additionalProperties")):
            if isinstance(option, dict):
                yield from walk(option, path, definitions)
        yield from ((f"{path} = {choice}", None) for choice in schema.get("enum", ()))
        for name, field in schema.get("properties", {}).items():
            yield f"{path}.{name}", ["required" if name in schema.get("required", ()) else ""]
            yield from walk(field, f"{path}.{name}", definitions)

    for owner, model in (("node", Config), ("connector", Settings)):
        schema = model.model_json_schema()
        yield from walk(schema, owner, schema.get("$defs", {}))


def rpcs():
    file = FileDescriptorProto.FromString(control_pb2.DESCRIPTOR.serialized_pb)

    def walk(messages, path):
        for message in messages:
            name = f"{path}.{message.name}"
            for field in message.field:
                yield (
                    f"{name}.{field.name}",
                    [field.number, field.type, field.type_name, field.label],
                )
            for values in message.enum_type:
                yield from ((f"{name}.{value.name}", value.number) for value in values.value)
            yield from walk(message.nested_type, name)

    yield from walk(file.message_type, file.package)
    for service in file.service:
        for method in service.method:
            yield f"{service.name}/{method.name}", [method.input_type, method.output_type]


if __name__ == "__main__":
    parts = python_api, commands, settings, rpcs
    print(json.dumps({part.__name__: dict(part()) for part in parts}))
