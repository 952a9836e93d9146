image: {repository: example/kvatlas}
tokens: {secret: kvatlas-tokens}
server:
  storage: {className: fast, size: 2Gi}
tls: {insecure: true}
