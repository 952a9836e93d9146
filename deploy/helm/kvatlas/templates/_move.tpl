{{/*
"true" while a lone server's registry has yet to move to etcd. The server moves it when it starts
with both its volume and etcd. Every pod of a StatefulSet would mount that volume, which only one
can, so there stays one server until that rollout is over. The next upgrade then adds the others.
*/}}
{{- define "kvatlas.movingToEtcd" -}}
{{- if .Values.server.storage.moveToEtcd -}}
true
{{- else if .Values.etcd.urls -}}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (include "kvatlas.name" .) -}}
{{- $args := (first .spec.template.spec.containers).args | join " " -}}
{{- $status := .status | default dict -}}
{{- $seen := eq (int $status.observedGeneration) (int .metadata.generation) -}}
{{- $updated := eq (toString $status.currentRevision) (toString $status.updateRevision) -}}
{{- $moved := and (contains "--etcd=" $args) $seen $updated $status.readyReplicas -}}
{{- if and (contains "--data-dir=/var/lib/kvatlas/server" $args) (not $moved) -}}
true
{{- end -}}
{{- end -}}
{{- end -}}
{{- end }}
