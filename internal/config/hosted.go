package config

// Hosted holds the settings of the providers sprites, daytona and vercel.
type Hosted struct {
	AllowUpload bool `json:"allow_upload" doc:"Send any project, ignored files included, to a hosted service without asking first."`
}
