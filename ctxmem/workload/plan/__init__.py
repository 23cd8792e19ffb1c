"""Sizing and pricing a deployment. All of it is modelled."""
