apiVersion: v2
name: kvatlas
description: KV-cache metadata service for LLM serving fleets
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
