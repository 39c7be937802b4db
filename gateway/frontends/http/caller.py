"""Gives FastAPI's routes what the router has found out about their caller."""

from fastapi import Request

from gateway.frontends.directory import Directory


def directory_of(request: Request) -> Directory:
    state = request.state
    return Directory(state.worker, state.exchange.settings, state.tenant)
