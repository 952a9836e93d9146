#!/bin/sh
# Makes the tokens and certificates of one installation.
#
#     make-secrets.sh DIR [SERVER_NAME]
#
# SERVER_NAME is the name in the servers' certificate, by default "kvatlas".
set -eu

fail() {
    echo "Error: $1" >&2
    exit 1
}

[ $# -eq 1 ] || [ $# -eq 2 ] || fail "usage: make-secrets.sh DIR [SERVER_NAME]"
target=${1%/}
server_name=${2:-kvatlas}
case $target in -* | "") fail "usage: make-secrets.sh DIR [SERVER_NAME]" ;; esac
case $server_name in *[!A-Za-z0-9.-]*) fail "$server_name is not a DNS name" ;; esac
[ ! -e "$target" ] || fail "$target exists; secrets that may be in use are not overwritten"
command -v openssl >/dev/null || fail "openssl is not installed"

# Built aside and then renamed, so that a failure leaves nothing half made.
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir "$work/tokens" "$work/authorities"

# Prints what openssl says only if it fails.
quietly() {
    said=$("$@" 2>&1) || fail "$said"
}

# new_key FILE_STEM COMMON_NAME OPENSSL_FLAGS...
new_key() {
    stem=$1 common_name=$2
    shift 2
    quietly openssl req -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
        -subj "/CN=$common_name" -keyout "$stem.key" "$@"
}

# authority NAME
authority() {
    stem=$work/authorities/$1
    new_key "$stem" "$1 authority" -x509 -days 3650 -out "$stem.crt" \
        -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign \
        -addext subjectKeyIdentifier=hash
}

# certificate FOLDER AUTHORITY USES NAMES
certificate() {
    folder=$work/$1 issuer=$work/authorities/$2
    mkdir "$folder"
    printf '%s\n' "extendedKeyUsage=$3" "subjectAltName=$4" authorityKeyIdentifier=keyid \
        >"$folder/extensions"
    new_key "$folder/tls" "$1" -out "$folder/request"
    quietly openssl x509 -req -in "$folder/request" -extfile "$folder/extensions" -days 365 \
        -CA "$issuer.crt" -CAkey "$issuer.key" -set_serial "0x$(openssl rand -hex 16)" \
        -out "$folder/tls.crt"
    cp "$issuer.crt" "$folder/ca.crt"
    rm "$folder/request" "$folder/extensions"
}

for name in agent-token router-token viewer-token admin-token key-secret; do
    openssl rand -hex 32 >"$work/tokens/$name"
done
key=$(openssl rand -hex 32)
echo "default $key" >"$work/tokens/api-keys"
# Engines take their key from a variable, where a line ending would become part of it.
key=$(openssl rand -hex 32)
printf %s "$key" >"$work/tokens/engine-api-key"

# Servers call one another with their own certificate, and etcd calls itself with its own.
# The name localhost is for a status page that is reached through a forwarded port.
authority kvatlas
certificate server-tls kvatlas serverAuth,clientAuth "DNS:$server_name,DNS:localhost"
certificate client-tls kvatlas clientAuth DNS:client
# For the ports of gateway and picker. Their names keep them from passing for a server.
certificate gateway-tls kvatlas serverAuth DNS:kvatlas-gateway
certificate picker-tls kvatlas serverAuth DNS:kvatlas-picker
# An authority of its own, so that an agent's certificate does not open etcd.
authority etcd
certificate etcd-tls etcd serverAuth,clientAuth DNS:etcd,IP:127.0.0.1
certificate etcd-client-tls etcd clientAuth DNS:kvatlas

# Compose mounts each file with its mode on the host, for a user other than its owner.
# The directory, which only its owner may enter, is what keeps them private.
chmod 0644 "$work"/tokens/* "$work"/*-tls/*
mv "$work" "$target"
