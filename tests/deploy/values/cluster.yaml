image: {repository: example/kvatlas}
tokens: {secret: kvatlas-tokens}
tls: {secret: kvatlas-tls}
etcd: {urls: ["https://etcd:2379"], tlsSecret: kvatlas-etcd, clientCertificate: true}
gateway: {enabled: true}
