package kube

import "time"

// These types have the fields of Kubernetes objects that the provider sets or reads. They are written by hand because
// the packages of k8s.io/api register all their types when the program starts, which every guest would wait for.

type metadata struct {
	Name        string            `json:"name,omitempty"`
	UID         string            `json:"uid,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
	Deleted     time.Time         `json:"deletionTimestamp,omitzero"`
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
