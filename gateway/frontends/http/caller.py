"""Gives FastAPI's routes what the router has found out about their caller."""

from fastapi import Request

from gateway.frontends.directory import Directory


def directory_of(request: Request) -> Directory:
    worker, exchange = request.state.worker, request.state.exchange
    access = worker.cluster.access(exchange.settings, lambda name: exchange.values(name.encode()))
    return Directory(worker, exchange.settings, request.state.tenant, access)
