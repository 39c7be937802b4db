"""What this front end adds to the application."""

from fastapi import APIRouter

from gateway.frontends.http.frontend import HttpFrontend

FRONTEND = HttpFrontend(APIRouter())
