image: {repository: example/kvatlas}
tokens: {insecure: true}
etcd: {urls: ["http://etcd:2379"]}
gateway: {enabled: true}
networkPolicy: {enabled: false}
