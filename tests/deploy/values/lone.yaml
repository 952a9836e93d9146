image: {repository: example/kvatlas}
tokens: {secret: kvatlas-tokens}
tls: {secret: kvatlas-tls}
gateway: {enabled: true}
