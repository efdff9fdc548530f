{{- /* A question goes to the hub as the name in a lookup, in parts that fit into a URL. */ -}}
{{- define "spokesync.ask" -}}
  {{- $text := printf "%s!" (toJson . | b64enc | replace "/" "_") -}}
  {{- $answer := dict -}}
  {{- range untilStep 0 (len $text) 32000 -}}
    {{- $answer = lookup "render.spokesync.io/v1" "Question" "" (substr . (add . 32000 | int) $text) -}}
  {{- end -}}
  {{- toJson $answer -}}
{{- end -}}

{{- /* Takes a function's name, the call's site and its arguments. Prints the value that is kept for that call. */ -}}
{{- define "spokesync.call" -}}
  {{- $f := first . -}}
  {{- $a := rest (rest .) -}}
  {{- $call := dict "function" $f "site" (index . 1) "arguments" $a -}}
  {{- $answer := include "spokesync.ask" (dict "call" $call) | fromJson -}}
  {{- $value := $answer.value -}}
  {{- if not (hasKey $answer "value") -}}
    {{- $ca := "" -}}
    {{- if hasPrefix "genSignedCert" $f -}}
      {{- $ca = buildCustomCert (b64enc (index $a 4).Cert) (b64enc (index $a 4).Key) -}}
    {{- end -}}
    {{- if eq $f "randAlphaNum" }}{{ $value = randAlphaNum (index $a 0) -}}
    {{- else if eq $f "randAlpha" }}{{ $value = randAlpha (index $a 0) -}}
    {{- else if eq $f "randNumeric" }}{{ $value = randNumeric (index $a 0) -}}
    {{- else if eq $f "randAscii" }}{{ $value = randAscii (index $a 0) -}}
    {{- else if eq $f "randBytes" }}{{ $value = randBytes (index $a 0) -}}
    {{- else if eq $f "uuidv4" }}{{ $value = uuidv4 -}}
    {{- else if eq $f "randInt" }}{{ $value = randInt (index $a 0) (index $a 1) | toString -}}
    {{- else if eq $f "now" }}{{ $value = now | date "2006-01-02T15:04:05.999999999Z07:00" -}}
    {{- else if eq $f "genPrivateKey" }}{{ $value = genPrivateKey (index $a 0) -}}
    {{- else if eq $f "shuffle" }}{{ $value = shuffle (index $a 0) -}}
    {{- else if eq $f "bcrypt" }}{{ $value = bcrypt (index $a 0) -}}
    {{- else if eq $f "htpasswd" }}{{ $value = htpasswd (index $a 0) (index $a 1) -}}
    {{- else if eq $f "encryptAES" }}{{ $value = encryptAES (index $a 0) (index $a 1) -}}
    {{- else if eq $f "genCA" }}{{ $value = genCA (index $a 0) (index $a 1) | toJson -}}
    {{- else if eq $f "genCAWithKey" }}{{ $value = genCAWithKey (index $a 0) (index $a 1) (index $a 2) | toJson -}}
    {{- else if eq $f "genSelfSignedCert" -}}
      {{- $value = genSelfSignedCert (index $a 0) (index $a 1) (index $a 2) (index $a 3) | toJson -}}
    {{- else if eq $f "genSelfSignedCertWithKey" -}}
      {{- $value = genSelfSignedCertWithKey (index $a 0) (index $a 1) (index $a 2) (index $a 3) (index $a 4) | toJson -}}
    {{- else if eq $f "genSignedCert" -}}
      {{- $value = genSignedCert (index $a 0) (index $a 1) (index $a 2) (index $a 3) $ca | toJson -}}
    {{- else if eq $f "genSignedCertWithKey" -}}
      {{- $value = genSignedCertWithKey (index $a 0) (index $a 1) (index $a 2) (index $a 3) $ca (index $a 5) | toJson -}}
    {{- end -}}
    {{- $_ := include "spokesync.ask" (dict "made" $value) -}}
  {{- end -}}
  {{- $value -}}
{{- end -}}

{{- /* A text from values or files is rewritten only here, where it is known to be a template. */ -}}
{{- define "spokesync.tpl" -}}
  {{- $text := first . -}}
  {{- if and (kindIs "string" $text) (contains "{{" $text) (regexMatch `\b(tpl|keys|FUNCTIONS)\b` $text) -}}
    {{- $text = (include "spokesync.ask" (dict "rewrite" $text) | fromJson).value -}}
  {{- end -}}
  {{- tpl $text (last .) -}}
{{- end -}}

{{- /* Runs before each template. `helm template` itself knows only revision 1. */ -}}
{{- define "spokesync.enter" -}}
  {{- $answer := include "spokesync.ask" (dict "enter" .Template.Name) | fromJson -}}
  {{- $_ := set .Release "Revision" (int $answer.value) -}}
{{- end -}}
