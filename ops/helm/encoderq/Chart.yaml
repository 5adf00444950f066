apiVersion: v2
name: encoderq
description: GPU workers, the HTTP gateway and the queues' metrics, on a Redis of your own
version: 0.1.0
appVersion: "0.2.0"
kubeVersion: ">=1.30.0-0"
