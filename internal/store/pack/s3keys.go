package pack

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"
	"gopkg.in/ini.v1"
)

const (
	keysTimeout = 10 * time.Second
	// rereadKeys is how long keys that name no expiry are used, since a profile's file may be rewritten.
	rereadKeys = time.Minute
	// retryKeys is the pause after a failed refresh, while the old keys still hold.
	retryKeys = 10 * time.Second
)

// A keyFinder decides where a bucket's keys come from. It contacts nothing.
type keyFinder struct {
	getenv   func(string) string
	region   string
	onAmazon bool // the bucket is at Amazon, and not at another service
}

// find returns the first source that is set up, in the order of Amazon's own tools. It never goes on to another if that
// one fails. The machine's metadata service comes last, and only for a bucket at Amazon, unless a variable names it.
func (f keyFinder) find() (credentials.Provider, error) {
	if f.getenv("AWS_ACCESS_KEY_ID") != "" {
		return f.variables()
	}
	if file := f.getenv("AWS_WEB_IDENTITY_TOKEN_FILE"); file != "" {
		return f.webIdentity(file, f.getenv("AWS_ROLE_ARN"), ""), nil
	}
	named := f.getenv("AWS_PROFILE")
	source, err := f.profile(cmp.Or(named, "default"), nil)
	if !errors.Is(err, errNoKeys) || named != "" {
		return source, err
	}
	if source, err := f.container(); err == nil {
		return source, nil
	}
	if f.onAmazon || f.getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT") != "" {
		return f.instance()
	}
	return nil, errNoKeys
}

var errNoKeys = errors.New("there are no keys")

func (f keyFinder) variables() (credentials.Provider, error) {
	keys := credentials.Value{
		AccessKeyID: f.getenv("AWS_ACCESS_KEY_ID"), SecretAccessKey: f.getenv("AWS_SECRET_ACCESS_KEY"),
		SessionToken: f.getenv("AWS_SESSION_TOKEN"), SignerType: credentials.SignatureV4,
	}
	if keys.AccessKeyID == "" || keys.SecretAccessKey == "" {
		return nil, errors.New("only one of the two variables with the keys is set, or neither")
	}
	return &credentials.Static{Value: keys}, nil
}

func (f keyFinder) webIdentity(tokenFile, role, session string) credentials.Provider {
	source := &credentials.IAM{Endpoint: f.stsEndpoint()}
	source.EKSIdentity.TokenFile, source.EKSIdentity.RoleARN, source.EKSIdentity.RoleSessionName = tokenFile, role, session
	return source
}

// container is the role of an ECS task, or of EKS Pod Identity. The library reads the same variables.
func (f keyFinder) container() (credentials.Provider, error) {
	if f.getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") == "" && f.getenv("AWS_CONTAINER_CREDENTIALS_FULL_URI") == "" {
		return nil, errNoKeys
	}
	return &credentials.IAM{Client: directClient()}, nil
}

func (f keyFinder) instance() (credentials.Provider, error) {
	if strings.EqualFold(f.getenv("AWS_EC2_METADATA_DISABLED"), "true") {
		return nil, errNoKeys
	}
	endpoint := cmp.Or(f.getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT"), credentials.DefaultIAMRoleEndpoint)
	return &credentials.IAM{Client: directClient(), Endpoint: strings.TrimSuffix(endpoint, "/")}, nil
}

// directClient passes no proxy, which would answer with its own machine's role.
func directClient() *http.Client {
	return &http.Client{Timeout: keysTimeout, Transport: &http.Transport{DisableKeepAlives: true}}
}

func (f keyFinder) stsEndpoint() string {
	switch named := f.getenv("AWS_ENDPOINT_URL_STS"); {
	case named != "":
		return named
	case f.region == "":
		return credentials.DefaultSTSRoleEndpoint
	case strings.HasPrefix(f.region, "cn-"):
		return "https://sts." + f.region + ".amazonaws.com.cn"
	}
	return "https://sts." + f.region + ".amazonaws.com"
}

// profile returns the source that a profile describes. Path holds the profiles that led to it by source_profile. The
// library reads a profile's own keys, SSO and credential_process, but knows nothing of roles.
func (f keyFinder) profile(name string, path []string) (credentials.Provider, error) {
	settings, err := f.readProfile(name)
	if err != nil {
		return nil, err
	}
	role, own := settings["role_arn"], &credentials.FileAWSCredentials{Profile: name}
	switch hasKeys := settings["aws_access_key_id"] != ""; {
	case hasKeys && len(path) > 0:
		return own, nil
	case slices.Contains(path, name):
		return nil, fmt.Errorf("the profile %q is its own source_profile, and has no keys", name)
	case role == "" && (hasKeys || settings["sso_role_name"] != "" || settings["credential_process"] != ""):
		return own, nil
	case role == "":
		return nil, fmt.Errorf("%w in the profile %q", errNoKeys, name)
	case settings["mfa_serial"] != "":
		return nil, fmt.Errorf("the profile %q needs an MFA code, for which nobody can be asked", name)
	case settings["web_identity_token_file"] != "":
		return f.webIdentity(settings["web_identity_token_file"], role, settings["role_session_name"]), nil
	}

	var source credentials.Provider
	switch from := settings["credential_source"]; {
	case settings["source_profile"] != "":
		source, err = f.profile(settings["source_profile"], append(path, name))
	case from == "Environment":
		source, err = f.variables()
	case from == "EcsContainer":
		source, err = f.container()
	case from == "Ec2InstanceMetadata":
		source, err = f.instance()
	default:
		err = errors.New("it names no source_profile or credential_source")
	}
	if err != nil {
		// It is not wrapped, or a broken default profile would count as none.
		return nil, fmt.Errorf("the role of the profile %q cannot be assumed: %s", name, err.Error())
	}
	return &assumedRole{source: source, STSAssumeRole: credentials.STSAssumeRole{STSEndpoint: f.stsEndpoint(), Options: credentials.STSAssumeRoleOptions{
		RoleARN: role, RoleSessionName: cmp.Or(settings["role_session_name"], "sandbox-mcp"), ExternalID: settings["external_id"], Location: cmp.Or(f.region, "us-east-1"),
	}}}, nil
}

// readProfile returns a profile's settings from both of its files. One that does not exist has none.
func (f keyFinder) readProfile(name string) (map[string]string, error) {
	settings := map[string]string{}
	for _, from := range []struct {
		variable, file string
		sections       []string
	}{
		{"AWS_CONFIG_FILE", "config", []string{name, "profile " + name}},
		{"AWS_SHARED_CREDENTIALS_FILE", "credentials", []string{name}},
	} {
		path := cmp.Or(f.getenv(from.variable), filepath.Join("/", f.getenv("HOME"), ".aws", from.file))
		file, err := ini.LooseLoad(path)
		if err != nil {
			// The parser's message may quote a key.
			return nil, fmt.Errorf("%s cannot be read as a file of profiles", path)
		}
		for _, section := range from.sections {
			for _, key := range file.Section(section).Keys() {
				settings[key.Name()] = key.Value()
			}
		}
	}
	return settings, nil
}

// An assumedRole asks for a role's keys with those of another source, which may have changed since the last time.
type assumedRole struct {
	credentials.STSAssumeRole
	source credentials.Provider
}

func (r *assumedRole) RetrieveWithCredContext(cc *credentials.CredContext) (credentials.Value, error) {
	keys, err := r.source.RetrieveWithCredContext(cc)
	if err != nil {
		return keys, err
	}
	r.Options.AccessKey, r.Options.SecretKey, r.Options.SessionToken = keys.AccessKeyID, keys.SecretAccessKey, keys.SessionToken
	return r.STSAssumeRole.RetrieveWithCredContext(cc)
}

// refreshedKeys renews keys half way to their expiry, and keeps the old ones for as long as they hold if that fails.
type refreshedKeys struct {
	credentials.Provider
	now  func() time.Time
	keys credentials.Value
	due  time.Time
}

func (r *refreshedKeys) IsExpired() bool { return !r.now().Before(r.due) }

func (r *refreshedKeys) RetrieveWithCredContext(cc *credentials.CredContext) (credentials.Value, error) {
	keys, err := r.Provider.RetrieveWithCredContext(cc)
	if err == nil && keys.AccessKeyID == "" {
		err = errNoKeys
	}
	switch now := r.now(); {
	case err == nil && keys.Expiration.IsZero():
		r.keys, r.due = keys, now.Add(rereadKeys)
	case err == nil:
		r.keys, r.due = keys, now.Add(keys.Expiration.Sub(now)/2)
	case now.Add(retryKeys).Before(r.keys.Expiration):
		r.due = now.Add(retryKeys)
	default:
		return keys, fmt.Errorf("get its keys: %w", err)
	}
	return r.keys, nil
}
