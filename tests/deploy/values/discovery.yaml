image: {repository: example/kvatlas}
tokens: {secret: kvatlas-tokens}
tls: {secret: kvatlas-tls}
discovery:
  selector: {app: engine, example.com/tier: gpu}
