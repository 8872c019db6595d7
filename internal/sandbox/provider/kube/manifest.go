package kube

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"path"
	"strconv"
	"strings"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

// Labels and annotations of pods.
const (
	labelManager = "app.kubernetes.io/managed-by"
	labelRole    = "sandbox-mcp/role"
	labelNetwork = "sandbox-mcp/network"

	product       = "sandbox-mcp"
	roleSandbox   = "sandbox"
	roleProbe     = "probe"
	networkClosed = "closed"

	// annotationLabels holds the manager's labels, which are too long and too free to be a pod's.
	annotationLabels = "sandbox-mcp/labels"
	// annotationSecret holds what hosts start a connection with. The pod itself has only its digest.
	annotationSecret = "sandbox-mcp/secret"
	// annotationUserIDs is on a namespace of OpenShift, as FIRST/COUNT or FIRST-LAST.
	annotationUserIDs = "openshift.io/sa.scc.uid-range"
)

// What is where in a pod.
const (
	installer     = "install" // the init container, which alone can write the guest
	mainContainer = "sandbox"

	ownFolder     = "/.sandbox-mcp"
	guestFolder   = ownFolder + "/bin"
	guestPath     = guestFolder + "/sandbox-mcp"
	stateFolder   = ownFolder + "/state"
	filesFolder   = ownFolder + "/files" // in the installer
	installedPath = guestFolder + "/installed"
	usualHome     = "/home/sandbox"
	workspacePath = "/workspace"

	guestSocket = "@sandbox-mcp"
	beaconPort  = 61900 // above those that Linux hands out
	userID      = 1000
)

// A sandbox mostly waits, so it asks the scheduler for far less than it may use.
const (
	defaultMemory   = 2 << 30
	defaultCPUs     = 2
	requestedMemory = 128 << 20
	requestedMillis = 50

	// probePeriod, in seconds, is shorter than a guest's shortest life, so that the kubelet sees each guest.
	probePeriod = 2
)

// awaitGuest is the init container's command: it waits until the guest is installed. It exits at once when a node's
// restart runs it again.
const awaitGuest = `trap 'exit 0' USR1; test -e ` + installedPath + ` || { read -r line; test -e ` + installedPath + `; }`

func checkSpec(spec provider.Spec) error {
	switch {
	case spec.Bind != "":
		return errs.InvalidArgument.Errorf("a pod cannot work in a folder of this machine; use the strategy copy_on_write, or the provider native or docker")
	case len(spec.Mounts) > 0:
		return errs.InvalidArgument.Errorf("a pod cannot see %s of this machine; remove workspace.mounts, and put the files in the image", spec.Mounts[0])
	case spec.Image == "":
		return errs.InvalidArgument.Errorf("a pod needs an image; set image in the configuration, such as debian:bookworm")
	case !path.IsAbs(spec.Root) || path.Clean(spec.Root) != spec.Root || spec.Root == "/" || spec.Root == "/etc" ||
		tree.Within(spec.Root, ownFolder) || tree.Within(spec.Root, "/proc") || tree.Within(spec.Root, "/sys"):
		return errs.InvalidArgument.Errorf("a pod cannot have its workspace at %q; set workspace.root to a folder such as /workspace", spec.Root)
	}
	return nil
}

func homeFor(root string) string {
	if tree.Within(usualHome, root) {
		return ownFolder + "/home"
	}
	return usualHome
}

func sandboxLabels() map[string]string {
	return map[string]string{labelManager: product, labelRole: roleSandbox, labelNetwork: networkClosed}
}

// manifestOf describes a pod that meets the restricted Pod Security profile.
func (p *Provider) manifestOf(spec provider.Spec, architectures []string) manifest {
	labels, _ := json.Marshal(spec.Labels) // It holds nothing that could fail.
	secret := digest(rand.Text())
	m := manifest{Metadata: metadata{
		Name: spec.ID, Labels: sandboxLabels(),
		Annotations: map[string]string{
			annotationLabels: string(labels), annotationSecret: secret,
			// An autoscaler would take the pod for one that can be moved, and end its processes to save a node.
			"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true",
		},
	}}
	install := containerOf(spec, installer, "sh", "-c", awaitGuest)
	install.Stdin, install.Mounts = true, []mount{{Volume: "guest", Path: guestFolder}, {Volume: "files", Path: filesFolder}}

	work := containerOf(spec, mainContainer, p.keepCommand(spec, secret)...)
	work.Env, work.Mounts = []variable{{"HOME", homeFor(spec.Root)}}, mountsFor(spec.Root)
	if root := spec.RealRoot(homeFor(spec.Root)); root != spec.Root {
		work.Mounts = append(work.Mounts, mount{Volume: "files", Path: root, SubPath: "workspace"})
	}
	work.Readiness = &tcpProbe{Period: probePeriod, Timeout: probePeriod, Failures: 1}
	work.Readiness.Socket.Port = beaconPort

	m.Spec = podSpec{
		InitContainers: []container{install}, Containers: []container{work}, Volumes: []volume{{Name: "guest"}, {Name: "files"}},
		Security:     podSecurity{NonRoot: true, User: userID, Group: userID},
		RuntimeClass: p.options.RuntimeClass, Hostname: mainContainer,
		RestartPolicy: "Always", // The files outlast a guest that the kernel killed.
		DNSPolicy:     "None",   // A look-up fails at once, where one that the policy drops would hang.
	}
	m.Spec.Security.Seccomp.Type = "RuntimeDefault"
	m.Spec.DNS.Nameservers = []string{"127.0.0.1"}
	m.Spec.Affinity.Node.Required.Terms = []selector{{Requirements: []requirement{
		{"kubernetes.io/os", "In", []string{"linux"}}, {"kubernetes.io/arch", "In", architectures},
	}}}
	return m
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func (p *Provider) keepCommand(spec provider.Spec, secret string) []string {
	command := []string{
		guestPath, "guest", "pod", "keep", "--root", spec.RealRoot(homeFor(spec.Root)), "--state", stateFolder, "--digest", digest(secret),
		"--socket", guestSocket, "--beacon", ":" + strconv.Itoa(beaconPort), "--linger=" + strconv.FormatBool(spec.Linger),
		// Kubernetes has this limit only for a whole node.
		fmt.Sprint("--pids=", cmp.Or(spec.Resources.PIDs, provider.DefaultPIDs(int(spec.Resources.CPUs)))),
	}
	if p.options.AllowOpenNetwork {
		command = append(command, "--note", "kubernetes.allow_open_network is set, so commands may be able to reach the network without the proxy")
	}
	return command
}

func containerOf(spec provider.Spec, name string, command ...string) container {
	c := container{Name: name, Image: spec.Image, PullPolicy: "IfNotPresent", WorkingDir: "/", MessagePolicy: "FallbackToLogsOnError"}
	for _, word := range command {
		c.Command = append(c.Command, strings.ReplaceAll(word, "$", "$$")) // The kubelet expands $(NAME).
	}
	memory, millis := cmp.Or(spec.Resources.Memory, defaultMemory), max(int64(cmp.Or(spec.Resources.CPUs, defaultCPUs)*1000), 1)
	c.Resources.Limits = quantities{CPU: fmt.Sprintf("%dm", millis), Memory: fmt.Sprint(memory)}
	c.Resources.Requests = quantities{CPU: fmt.Sprintf("%dm", min(millis, requestedMillis)), Memory: fmt.Sprint(min(memory, requestedMemory))}
	c.Security.Capabilities.Drop = []string{"ALL"}
	return c
}

// mountsFor shows the workspace twice, since only root could put a link in /.
func mountsFor(root string) []mount {
	mounts := []mount{
		{Volume: "guest", Path: guestFolder, ReadOnly: true},
		{Volume: "files", Path: stateFolder, SubPath: "state"},
		{Volume: "files", Path: "/etc/passwd", SubPath: "passwd", ReadOnly: true},
		{Volume: "files", Path: "/etc/group", SubPath: "group", ReadOnly: true},
		{Volume: "files", Path: wire.SSHConfigFile, SubPath: "ssh_config", ReadOnly: true},
		{Volume: "files", Path: homeFor(root), SubPath: "home"},
	}
	if root != "/tmp" {
		mounts = append(mounts, mount{Volume: "files", Path: "/tmp", SubPath: "tmp"})
	}
	if !tree.Within(root, workspacePath) {
		mounts = append(mounts, mount{Volume: "files", Path: workspacePath, SubPath: "workspace"})
	}
	return append(mounts, mount{Volume: "files", Path: root, SubPath: "workspace"})
}

// These types have the fields of Kubernetes objects that the provider sets or reads. They are written by hand because
// the packages of k8s.io/api register all their types when the program starts, which every guest would wait for.

type metadata struct {
	Name        string            `json:"name,omitempty"`
	UID         string            `json:"uid,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
	Deleted     time.Time         `json:"deletionTimestamp,omitzero"`
	Owners      []owner           `json:"ownerReferences,omitempty"`
}

type owner struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Name       string `json:"name"`
	UID        string `json:"uid"`
	Controller bool   `json:"controller"`
}

type page[T any] struct {
	Metadata struct {
		Continue string `json:"continue"`
	} `json:"metadata"`
	Items []T `json:"items"`
}

// A manifest is a pod as it is sent.
type manifest struct {
	Metadata metadata `json:"metadata"`
	Spec     podSpec  `json:"spec"`
}

type podSpec struct {
	InitContainers []container `json:"initContainers"`
	Containers     []container `json:"containers"`
	Volumes        []volume    `json:"volumes"`
	Security       podSecurity `json:"securityContext"`
	RuntimeClass   string      `json:"runtimeClassName,omitempty"`
	Hostname       string      `json:"hostname"`
	MountToken     bool        `json:"automountServiceAccountToken"`
	ServiceLinks   bool        `json:"enableServiceLinks"`
	RestartPolicy  string      `json:"restartPolicy"`
	Grace          int         `json:"terminationGracePeriodSeconds"`
	Deadline       int         `json:"activeDeadlineSeconds,omitempty"`
	DNSPolicy      string      `json:"dnsPolicy"`
	DNS            struct {
		Nameservers []string `json:"nameservers"`
	} `json:"dnsConfig"`
	Affinity struct {
		Node struct {
			Required struct {
				Terms []selector `json:"nodeSelectorTerms"`
			} `json:"requiredDuringSchedulingIgnoredDuringExecution"`
		} `json:"nodeAffinity"`
	} `json:"affinity"`
}

type podSecurity struct {
	NonRoot bool `json:"runAsNonRoot"`
	User    int  `json:"runAsUser"`
	Group   int  `json:"runAsGroup"`
	Seccomp struct {
		Type string `json:"type"`
	} `json:"seccompProfile"`
}

type container struct {
	Name          string     `json:"name"`
	Image         string     `json:"image"`
	PullPolicy    string     `json:"imagePullPolicy"`
	Command       []string   `json:"command"`
	WorkingDir    string     `json:"workingDir"`
	Env           []variable `json:"env,omitempty"`
	Stdin         bool       `json:"stdin,omitempty"`
	Mounts        []mount    `json:"volumeMounts"`
	Readiness     *tcpProbe  `json:"readinessProbe,omitempty"`
	MessagePolicy string     `json:"terminationMessagePolicy"`
	Resources     struct {
		Limits   quantities `json:"limits"`
		Requests quantities `json:"requests"`
	} `json:"resources"`
	Security struct {
		Escalation   bool `json:"allowPrivilegeEscalation"`
		Capabilities struct {
			Drop []string `json:"drop"`
		} `json:"capabilities"`
	} `json:"securityContext"`
}

type variable struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

type quantities struct {
	CPU    string `json:"cpu"`
	Memory string `json:"memory"`
}

type tcpProbe struct {
	Socket struct {
		Port int `json:"port"`
	} `json:"tcpSocket"`
	Period   int `json:"periodSeconds"`
	Timeout  int `json:"timeoutSeconds"`
	Failures int `json:"failureThreshold"`
}

type volume struct {
	Name     string   `json:"name"`
	EmptyDir struct{} `json:"emptyDir"`
}

type mount struct {
	Volume   string `json:"name"`
	Path     string `json:"mountPath"`
	SubPath  string `json:"subPath,omitempty"`
	ReadOnly bool   `json:"readOnly,omitempty"`
}

// A pod is one as it is read.
type pod struct {
	Metadata metadata `json:"metadata"`
	Status   struct {
		Phase      string            `json:"phase"`
		Message    string            `json:"message"`
		IP         string            `json:"podIP"`
		Conditions []condition       `json:"conditions"`
		Init       []containerStatus `json:"initContainerStatuses"`
		Containers []containerStatus `json:"containerStatuses"`
	} `json:"status"`
}

type condition struct {
	Type    string    `json:"type"`
	Status  string    `json:"status"`
	Message string    `json:"message"`
	Since   time.Time `json:"lastTransitionTime"`
}

type containerStatus struct {
	Name     string         `json:"name"`
	State    containerState `json:"state"`
	Last     containerState `json:"lastState"`
	Restarts int            `json:"restartCount"`
}

type containerState struct {
	Waiting    *stateDetail `json:"waiting"`
	Running    *stateDetail `json:"running"`
	Terminated *stateDetail `json:"terminated"`
}

type stateDetail struct {
	Reason   string    `json:"reason"`
	Message  string    `json:"message"`
	ExitCode int       `json:"exitCode"`
	Started  time.Time `json:"startedAt"`
}

type event struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

type networkPolicy struct {
	Metadata metadata `json:"metadata"`
	Spec     struct {
		Pods    selector   `json:"podSelector"`
		Types   []string   `json:"policyTypes"`
		Ingress []struct{} `json:"ingress,omitempty"`
		Egress  []struct{} `json:"egress,omitempty"`
	} `json:"spec"`
}

type selector struct {
	Labels       map[string]string `json:"matchLabels,omitempty"`
	Requirements []requirement     `json:"matchExpressions,omitempty"`
}

type requirement struct {
	Key      string   `json:"key"`
	Operator string   `json:"operator"`
	Values   []string `json:"values"`
}

type accessReview struct {
	Spec struct {
		Access access `json:"resourceAttributes"`
	} `json:"spec"`
	Status struct {
		Allowed bool `json:"allowed"`
	} `json:"status"`
}

type access struct {
	Namespace   string `json:"namespace"`
	Verb        string `json:"verb"`
	Resource    string `json:"resource"`
	Subresource string `json:"subresource,omitempty"`
}
