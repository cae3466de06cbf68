{{- /* What the schema cannot say, or cannot say clearly. */ -}}
{{- $model := .Values.model }}
{{- $warmer := .Values.warmer }}
{{- $revision := $model.revision | default "" }}

{{- if not .Values.image }}
{{- fail "set image to what deploy/Dockerfile builds; none is published" }}
{{- end }}

{{- if eq (empty $model.hub) (empty $model.volume) }}
{{- fail "set either model.hub or model.volume" }}
{{- else if $model.hub }}
{{- if not (regexMatch `^[\w.-]+/[\w.-]+$` $model.hub) }}
{{- fail (printf "model.hub is %q; write ORG/NAME, and put the commit in model.revision" $model.hub) }}
{{- else if not (regexMatch `^[0-9a-f]{40}$` $revision) }}
{{- fail (printf "model.revision is %q; give all 40 digits of a commit, as `git ls-remote https://huggingface.co/%s main` prints them" $revision $model.hub) }}
{{- else if $model.path }}
{{- fail "model.path is for model.volume; choose files of the Hub with model.include" }}
{{- end }}
{{- else if has ".." (splitList "/" ($model.path | default "")) }}
{{- fail "model.path must stay inside model.volume" }}
{{- else if and (or $warmer.enabled $revision) (not (regexMatch `^[0-9a-f]{64}$` $revision)) }}
{{- fail (printf "model.revision is %q; give all 64 digits of the version id. The source logs it, if installed with warmer.enabled=false" $revision) }}
{{- end }}

{{- if and $warmer.enabled (not $warmer.nodeSelector) (not $warmer.affinity) }}
{{- fail "choose the nodes to fill with warmer.nodeSelector or warmer.affinity; {kubernetes.io/os: linux} takes all" }}
{{- end }}

{{- $ports := list (int .Values.source.port) (int .Values.source.metricsPort) (int $warmer.port) (int $warmer.metricsPort) }}
{{- if ne (len (uniq $ports)) 4 }}
{{- fail "the ports and metrics ports of source and warmer must all differ" }}
{{- end }}
