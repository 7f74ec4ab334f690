"""Rates as files for Kubernetes, KubeVirt and OpenStack."""
