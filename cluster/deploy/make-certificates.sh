#!/bin/sh
# Create a private certificate authority, one certificate for the whole cluster and a Dask
# configuration that requires it. Usage: make-certificates.sh OUTPUT_DIRECTORY
set -eu
umask 077
mkdir "$1"
cd "$1"

key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
openssl req -x509 $key -days 365 -subj /CN=dtrees-authority -keyout ca.key -out ca.pem \
    -addext keyUsage=critical,keyCertSign
openssl req -x509 $key -days 365 -subj /CN=dtrees -keyout node.key -out node.pem \
    -CA ca.pem -CAkey ca.key -addext basicConstraints=critical,CA:FALSE
rm ca.key  # Without this key, no other certificate can be signed.

cat > dask.yaml <<END
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: "$PWD/ca.pem"
      scheduler: &node {cert: "$PWD/node.pem", key: "$PWD/node.key"}
      worker: *node
      client: *node
END
