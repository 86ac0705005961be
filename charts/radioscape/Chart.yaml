apiVersion: v2
name: radioscape
description: Radio sensing services that classify signals, locate devices and track people
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
