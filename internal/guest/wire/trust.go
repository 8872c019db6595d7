package wire

// Trust writes files in which some authorities stand beside those that the sandbox trusts already. It is cheap
// when nothing has changed.
const Trust Method[TrustRequest, TrustFiles] = "trust"

// A TrustRequest names the authorities to trust.
type TrustRequest struct {
	Authorities []byte            // PEM
	Env         map[string]string // the variables that commands get besides the guest's own
	Roots       []byte            // PEM, for a sandbox that has no roots of its own; the guest keeps it
}

// TrustFiles are paths in the sandbox, outside the workspace.
type TrustFiles struct {
	PEM, Java  string
	NeedsRoots bool // the files lack the usual roots; call again with [TrustRequest.Roots]
}

// TrustVariables returns the variables by which programs are told of a PEM file with authorities.
func TrustVariables() []string {
	return []string{
		"SSL_CERT_FILE", "NIX_SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO",
		"NODE_EXTRA_CA_CERTS", "npm_config_cafile", "NPM_CONFIG_CAFILE", "DENO_CERT", "AWS_CA_BUNDLE", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
	}
}

// SystemRootFiles returns the places where systems keep their roots as one PEM file.
func SystemRootFiles() []string {
	return []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}
}
