# Discovery against a real kube-apiserver and a real DNS server. It needs root, and on the PATH
# etcd, kube-apiserver, kube-controller-manager, kubectl, helm, openssl, dnsmasq and ip.
# The tests run in network and mount namespaces of their own.
.PHONY: test-fleets

test-fleets: $(VENV)/.dev
	unshare --net --mount sh -c 'ip link set lo up && exec "$$@"' - \
		$(BIN)/pytest tests/fleets -m fleets --timeout 600 $(PYTEST_FLAGS)
